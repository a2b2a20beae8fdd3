"""How the forward pass reaches a tensor, with any adapters that it has."""

from typing import Any

import torch
from torch import Tensor, nn

from lockstep.torch import _peft
from lockstep.torch._lora import Adapted


class Slot:
    """One of the daemon's tensors, and the place where the model keeps it."""

    def __init__(
        self, name: str, owner: nn.Module, wrappers: list[nn.Module], *, fp32: bool, tied: bool
    ) -> None:
        """`wrappers` are those that PEFT has put around the module that owns the tensor."""
        self.name = name  # as in the state_dict of the model without wrappers
        self.fp32 = fp32  # whether the daemon keeps it so, whatever type the activations have
        self.tied = tied  # whether it is only a second name of another slot's tensor
        self._owner, self._attribute = owner, name.rpartition(".")[2]
        self.lora = [each for each in wrappers if _peft.adapts(each, self._attribute)]
        self.copies = next(filter(_peft.holds_copies, wrappers), None)  # of modules_to_save
        self.shape = self.tensor.shape
        self.stored = self.tensor.dtype  # Another type in a forward pass is an FSDP policy's.

    @property
    def tensor(self) -> Tensor:
        """Without any adapter. Under FSDP2 it is a shard, except while its module runs."""
        copy = self.copies and _peft.active_copy(self.copies)
        tensor: Tensor = getattr(copy or self._owner, self._attribute)
        return tensor

    def factors(self) -> list[_peft.Factors]:
        """Of the adapters that are active now."""
        return [factors for wrapper in self.lora for factors in _peft.active_factors(wrapper)]

    def served_dtype(self, activations: torch.dtype) -> torch.dtype:
        return torch.float32 if self.fp32 else activations

    def value(self, dtype: torch.dtype) -> Any:
        """For a kernel whose activations have that type, with any adapters merged in."""
        return self.adapted(dtype).value(self.served_dtype(dtype))

    def adapted(self, dtype: torch.dtype) -> Adapted:
        """The same with the adapters apart, for an op that keeps to their low rank in backward."""
        factors, tensor = self.factors(), self.tensor
        # A kernel would round the tensor to `dtype` anyway, but the merge comes before that.
        harmless = () if self.fp32 else (self.stored,) if factors else (self.stored, dtype)
        _require_not_downcast(self.name, tensor, harmless)
        for factor in (factor for each in factors for factor in (each.a, each.b)):
            _require_not_downcast(f"an adapter of {self.name}", factor, ())
        return Adapted(tensor, tuple(each.adapter() for each in factors))


def tied_pairs(slots: dict[str, Slot]) -> list[tuple[Slot, Slot]]:
    """The head and the embedding, if the daemon has one tensor for both."""
    return [(slot, slots["model.embed_tokens.weight"]) for slot in slots.values() if slot.tied]


def require_still_tied(slots: dict[str, Slot]) -> None:
    """Two equal tensors will do only until they are trained."""
    for pair in tied_pairs(slots) if torch.is_grad_enabled() else ():
        head, embedding = (each.tensor for each in pair)
        if head is not embedding and (head.requires_grad or embedding.requires_grad):
            raise ValueError(
                "tie_word_embeddings is true, and lm_head.weight is another parameter than the "
                "embedding, as it is after to_empty; call model.tie_weights()"
            )


def check_adapters(slots: dict[str, Slot]) -> None:
    """Whether each of the daemon's tensors is still one tensor, of the right type."""
    for slot in slots.values():
        if slot.copies and slot.fp32:
            raise ValueError(
                f"modules_to_save names the module of {slot.name}, which must stay fp32; adapt it "
                "with target_parameters, or call requires_grad_() on it"
            )
    for pair in tied_pairs(slots):
        apart = any(each.copies for each in pair) and pair[0].tensor is not pair[1].tensor
        if apart or any(each.lora for each in pair):
            raise ValueError(
                "tie_word_embeddings is true, so the daemon has one tensor for embed_tokens and "
                "lm_head, and an adapter would make two; leave both out of the adapter, or untie "
                "them and serve that"
            )


def _require_not_downcast(name: str, tensor: Tensor, harmless: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in (torch.float32, *harmless):
        raise TypeError(
            f"{name} has been downcast from fp32 since align, to {tensor.dtype}. Cast the model "
            "before align, and shard it with lockstep.torch.fully_shard, which gives a tensor that "
            "must stay fp32 a group of its own"
        )
