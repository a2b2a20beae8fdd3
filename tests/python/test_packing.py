"""However a batch marks its sequences, an aligned model gives their own bits, or raises."""

import itertools

import pytest
import torch
from transformers import DataCollatorWithFlattening

from lockstep.torch import align, record_routes
from tests.e2e.checkpoints import make_model, random_tokens

LENGTHS = [5, 1, 12]
SEQUENCES = [random_tokens(length, seed=length) for length in LENGTHS]
IDS = torch.tensor([list(itertools.chain(*SEQUENCES))])
NUMBERS = torch.repeat_interleave(torch.tensor(LENGTHS))[None]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
OFFSETS = torch.tensor([0, 5, 6, 18], dtype=torch.int32)
MARKERS = {
    "position_ids": POSITIONS,
    "attention_mask": NUMBERS + 1,
    "seq_idx": NUMBERS.int(),
    "cu_seq_lens_q": OFFSETS,
    "cu_seq_lens_k": OFFSETS,
}


@pytest.fixture(scope="module", params=["granitemoe", "deepseek_v4", "qwen3_5_moe", "gpt_oss"])
def model(request):
    return align(make_model(request.param), dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def alone(model):
    return torch.cat([model(torch.tensor([each])).logits[0] for each in SEQUENCES])


@pytest.mark.parametrize("names", [*zip(MARKERS), tuple(MARKERS)], ids="+".join)
def test_any_marker_keeps_sequences_apart(model, alone, names):
    with record_routes(model) as routes:
        logits = model(IDS, **{name: MARKERS[name] for name in names}).logits
    assert torch.equal(logits[0], alone)
    assert [len(each) + 1 for each in routes] == LENGTHS


@pytest.mark.parametrize("axes", [3, 4])
def test_so_do_the_positions_of_mrope(model, alone, axes):
    assert torch.equal(model(IDS, position_ids=POSITIONS.expand(axes, 1, -1)).logits[0], alone)


def test_no_gradient_reaches_padding_or_another_sequence(model):
    """The second sequence has padding before it, inside it and after it."""
    numbers = torch.tensor([[1] * 5 + [0, 2, 2, 0, 0] + [2] * 8 + [0, 3, 3]])
    ids, embedded = torch.tensor([random_tokens(numbers.shape[1])]), []
    with model.get_input_embeddings().register_forward_hook(lambda *call: embedded.append(call[2])):
        logits = model(ids, numbers).logits
    [gradient] = torch.autograd.grad(logits[numbers == 2].float().square().sum(), embedded)
    assert torch.equal(gradient.any(2), numbers == 2)


@pytest.mark.parametrize("positions", [True, False])
def test_the_batches_of_transformers_collator(model, alone, positions):
    collate = DataCollatorWithFlattening(
        return_position_ids=positions, return_flash_attn_kwargs=True, return_seq_idx=True
    )
    batch = collate([{"input_ids": each} for each in SEQUENCES])
    assert torch.equal(model(**batch, num_items_in_batch=torch.tensor(15)).logits[0], alone)


@pytest.mark.parametrize(
    "markers",
    [
        {"attention_mask": [[0] * 5 + [7] * 5 + [0, 2], [2] * 12]},
        {"position_ids": [[1] * 5 + [0, 1, 2, 3, 4, 1, 0], list(range(12))]},
        {"seq_idx": [[-1] * 5 + [0] * 5 + [-1, 1], [0] * 12]},
        {"cu_seq_lens_q": [0, 5, 6, 18]},
        {"cu_seq_lens_q": [0, 10, 12, 24]},
    ],
)
def test_markers_go_with_padding_and_several_rows(model, alone, markers):
    real = torch.tensor([[0] * 5 + [1] * 5 + [0, 1], [1] * 12]).bool()
    ids = torch.zeros(2, 12, dtype=torch.long).masked_scatter(real, IDS)
    inputs = {"attention_mask": real} | {k: torch.tensor(v) for k, v in markers.items()}
    assert torch.equal(model(ids, **inputs).logits[real], alone)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (MARKERS | {"position_ids": torch.arange(18)[None]}, "and position_ids disagree"),
        (MARKERS | {"seq_idx": NUMBERS.clamp(max=1)}, "seq_idx disagree .* row 0, column 6"),
        (MARKERS | {"cu_seq_lens_k": torch.tensor([0, 18])}, "cu_seq_lens_k disagree"),
        ({"cu_seq_lens_q": OFFSETS[:-1]}, "must rise from 0 to the number of tokens, 18"),
        ({"cu_seq_lens_q": OFFSETS[[0, 2, 1, 3]]}, "must rise"),
        ({"input_ids": IDS.view(2, 9), "cu_seq_lens_q": OFFSETS}, "next row"),
        ({"attention_mask": NUMBERS % 2 + 1}, "returns to an earlier sequence"),
        ({"attention_mask": torch.where(NUMBERS > 0, 0, -torch.inf)}, "additive"),
        ({"attention_mask": (NUMBERS == NUMBERS.T).tril()[None, None]}, r"is \[1, 1, 18, 18\]"),
        ({"attention_mask": {"full_attention": None}}, "is a dict"),
        ({"position_ids": POSITIONS.expand(2, 1, 18)}, "position_ids has the shape"),
        ({"position_ids": POSITIONS * torch.tensor([[[1]], [[1]], [[0]]])}, "axes of position_ids"),
        ({"position_ids": torch.arange(18, 36)[None]}, "begin a sequence at 18"),
        ({"position_ids": torch.tensor([[*range(10), *range(4, 12)]])}, "begin a sequence at 4"),
        ({"cu_seqlens": OFFSETS}, "does not know the argument cu_seqlens"),
        ({"packed_seq_params": object()}, "does not know the argument packed_seq_params"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_what_marks_no_whole_sequences_is_an_error(model, inputs, message):
    with pytest.raises(ValueError, match=message):
        model(**{"input_ids": IDS} | inputs)
