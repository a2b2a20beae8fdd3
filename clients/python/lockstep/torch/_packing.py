"""Finds a batch's sequences, from each of the ways in which trainers mark them.

Everything here is on the CPU. A marker gives, for each real token in order, whether it begins one.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k")
# The keyword arguments that are understood: markers, and those that say nothing of attention.
_KNOWN = {
    *("attention_mask", "position_ids", "seq_idx", *_OFFSETS, "max_length_q", "max_length_k"),
    *("input_ids", "inputs_embeds", "token_type_ids", "cache_position", "past_key_values"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "output_hidden_states"),
    "mm_token_type_ids",
}


def find_sequences(shape: torch.Size, inputs: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The real tokens' indices in the flattened batch, and whether each begins a sequence.

    `inputs` holds the arguments of a decoder's forward pass. Markers that disagree are an error.
    """
    _refuse_unknown(inputs)
    mask = _mask(inputs.get("attention_mask"), shape)
    real = mask.flatten().nonzero()[:, 0]
    rows = _changes(real // shape[1])

    marked: dict[str, Tensor] = {}
    if (mask > 1).any():  # Zeros and ones mark only the padding.
        marked["attention_mask"] = _by_segment("attention_mask", mask.flatten()[real], rows)
    if (ids := inputs.get("seq_idx")) is not None:
        marked["seq_idx"] = _by_segment("seq_idx", _by_token("seq_idx", ids, shape)[real], rows)
    for name in _OFFSETS:
        if (offsets := inputs.get(name)) is not None:
            marked[name] = _by_offset(name, offsets, real, shape.numel())
            if (rows & ~marked[name]).any():
                raise ValueError(f"{name} has a sequence that runs on into the batch's next row")
    if (positions := inputs.get("position_ids")) is not None:
        positions = _text_positions(positions, shape, real)
        marked["position_ids"] = _by_position(positions, real % shape[1], rows)

    first, begins = next(iter(marked.items()), ("", rows))
    for name, others in marked.items():
        if len(disputed := real[begins != others]):
            row, column = divmod(int(disputed[0]), shape[1])
            raise ValueError(
                f"{first} and {name} disagree on whether a sequence begins at row {row}, column "
                f"{column}; make them agree, or give only one"
            )
    return real, begins


def _refuse_unknown(inputs: Mapping[str, Any]) -> None:
    """transformers hands any keyword to a custom attention function, which may mask by it."""
    for name, value in inputs.items():
        if name not in _KNOWN and not isinstance(value, bool | int | float | str | None):
            raise ValueError(
                f"an aligned model does not know the argument {name}, and would ignore any "
                "sequences that it marks; leave it out, and mark them with position_ids"
            )


def _mask(mask: Any, shape: torch.Size) -> Tensor:
    if mask is None:
        return torch.ones(shape, dtype=torch.long)
    if not isinstance(mask, Tensor) or mask.shape != shape:
        given = list(mask.shape) if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise ValueError(
            f"attention_mask is {given}, and must have the shape {list(shape)} of the tokens; "
            "to pack sequences, restart position_ids"
        )
    numbers: Tensor = mask.long().cpu()
    if ((numbers < 0) | (numbers != mask.cpu())).any():
        raise ValueError(
            "attention_mask must hold 0 for padding, and 1 or a sequence's number for a token; "
            "it cannot be an additive mask"
        )
    return numbers


def _by_token(name: str, values: Any, shape: torch.Size) -> Tensor:
    """Flattened. One row may stand for all."""
    tensor = torch.as_tensor(values).cpu().long()
    if tensor.shape not in (shape, (1, shape[1]), (shape[1],)):
        raise ValueError(
            f"{name} has the shape {list(tensor.shape)}, and the tokens have {list(shape)}"
        )
    return tensor.expand(shape).flatten()


def _text_positions(values: Any, shape: torch.Size, real: Tensor) -> Tensor:
    """Of the real tokens. mRoPE has three axes, which may follow a row of plain positions."""
    tensor = torch.as_tensor(values).cpu()
    axes = tensor if tensor.dim() == 3 and len(tensor) in (3, 4) else [tensor]
    first, *others = (_by_token("position_ids", axis, shape)[real] for axis in axes)
    if not all(torch.equal(first, other) for other in others):
        raise ValueError(
            "the axes of position_ids differ, as they do for an image; the daemon serves text "
            "only, which has the same position on each"
        )
    return first


def _changes(values: Tensor) -> Tensor:
    """Where a value is not the one before it, as the first never is."""
    return values.diff(prepend=values[:1] - 1) != 0


def _by_segment(name: str, ids: Tensor, rows: Tensor) -> Tensor:
    begins = rows | _changes(ids)
    segments = list(zip(rows.cumsum(0)[begins].tolist(), ids[begins].tolist(), strict=True))
    if len(set(segments)) < len(segments):
        raise ValueError(f"{name} returns to an earlier sequence; each must be in one piece")
    return begins


def _by_offset(name: str, values: Any, real: Tensor, tokens: int) -> Tensor:
    """The offsets count every token of the flattened batch, or else only the real ones."""
    offsets = torch.as_tensor(values).cpu().long().flatten()
    ends = offsets[:1].tolist() + offsets[-1:].tolist()
    if ends not in ([0, tokens], [0, len(real)]) or (offsets.diff() < 0).any():
        raise ValueError(f"{name} must rise from 0 to the number of tokens, {len(real)}")
    places = real if ends[1] == tokens else torch.arange(len(real))
    return _changes(torch.bucketize(places, offsets, right=True))


def _by_position(positions: Tensor, columns: Tensor, rows: Tensor) -> Tensor:
    """Positions may count padding or not, so each may run ahead by the padding before it."""
    padding = torch.where(rows, columns, columns.diff(prepend=columns[:1]) - 1)
    rise = positions.diff(prepend=positions[:1])
    begins = rows | (rise <= 0)
    if (~begins & (rise > padding + 1)).any():
        raise ValueError("position_ids skip ahead; they must count up by one, or restart")
    if len(late := positions[begins & (positions > padding)]):
        raise ValueError(
            f"position_ids begin a sequence at {late[0]}, and must begin at 0; an aligned model "
            "needs whole sequences, and not a branch of a shared prefix or one rank's part"
        )
    return begins
