"""The daemon accepts the drafts that the head should make, and they change no sample."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM

from tests.e2e.calls import emulated, essence
from tests.e2e.test_load import COLD, assert_load_changes_nothing, traffic
from tests.families import FAMILIES, MTP_FAMILIES, and_the_rest
from tests.harness.daemon import Daemon
from tests.mtp import heads
from tests.mtp.drafts import PROMPTS, counted, counts, mtp_flag

SYMBOLS = 24


@torch.no_grad()
def expected_counts(model, head, prompt, sample, most, undrafted):
    """Greedy drafts by transformers, once the sample has `undrafted` tokens."""
    ids = torch.tensor([prompt + sample])
    states = model.model(ids).last_hidden_state
    known, drafted, accepted = len(prompt) + undrafted, 0, 0
    while known < ids.shape[1]:
        depth = min(most, ids.shape[1] - known - 1)
        hidden, right = states[:, : known - 1], 0
        while right < depth:
            out = heads.run_head(model, head, ids[:, 1 : known + right], hidden)[:, -1:]
            if model.lm_head(out).argmax() != ids[0, known + right]:
                break
            hidden, right = torch.cat([hidden, out], 1), right + 1
        known, drafted, accepted = known + right + 1, drafted + depth, accepted + right
    return drafted, accepted


def assert_some_drafts_were_right(daemon):
    drafted, accepted = counts(daemon)
    assert 0 < accepted < drafted


def assert_counts_are_predicted(daemon, folder, family, most, prompts, tokens, undrafted=(1,)):
    model, head = heads.load(folder, family, torch.float64)
    for prompt in prompts:
        sample, ours = counted(daemon, prompt, temperature=0, max_tokens=tokens)
        ids = list(sample.token_ids)
        with heads.our_ties():
            assert ours in [expected_counts(model, head, prompt, ids, most, n) for n in undrafted]
    assert_some_drafts_were_right(daemon)


@pytest.mark.parametrize(
    ("family", "most", "chunk"),
    and_the_rest([("glm4_moe", 1, 64), ("glm4_moe", 4, 5)], 3, 7, among=MTP_FAMILIES),
)
def test_greedy_counts_are_those_that_transformers_head_gives(with_head, family, most, chunk):
    folder = with_head(family, favour=True)
    flags = ["--dtype=float32", "--block-size=4", f"--max-num-batched-tokens={chunk}", COLD]
    with Daemon(folder, mtp_flag(most), *flags) as daemon:
        assert_counts_are_predicted(daemon, folder, family, most, PROMPTS, tokens=40)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("glm4_moe", []),
        ("qwen3_5_moe", ["--expert-parallel-size=2"]),
        ("glm4_moe", ["--tensor-parallel-size=2"]),
    ],
)
def test_so_they_are_in_cuda_graphs(with_head, family, ranks):
    folder = with_head(family, cuda_sizes=True, favour=True)
    flags = ["--dtype=float32", "--num-kv-blocks=16", "--max-num-seqs=2", COLD, *ranks]
    with emulated(folder, mtp_flag(3), *flags) as daemon:
        # Overlap scheduling may start the second step before there is anything to draft from.
        assert_counts_are_predicted(daemon, folder, family, 3, PROMPTS, 20, undrafted=(1, 2))


def sentences(count, length):
    """Two chains, interleaved: nine times in ten, a symbol follows from the one two places back.

    So a first draft must come from the hidden state, and a second from the head's own output.
    """
    successor = torch.randperm(SYMBOLS, generator=torch.Generator().manual_seed(0))
    text = torch.randint(SYMBOLS, (count, length))
    for place in range(2, length):
        regular = torch.rand(count) < 0.9
        text[regular, place] = successor[text[regular, place - 2]]
    return text


def train(model, head, steps):
    optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()], lr=4e-3)
    for _ in range(steps):
        text = sentences(12, 24)
        hidden, loss = model.model(text[:, :-1]).last_hidden_state, 0
        for ahead in (1, 2, 3):
            if ahead > 1:
                hidden = heads.run_head(model, head, text[:, ahead - 1 : -1], hidden[:, :-1])
            loss += cross_entropy(model.lm_head(hidden).mT, text[:, ahead:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def test_a_trained_head_has_most_drafts_accepted(tmp_path, record_property):
    family = "glm4_moe"
    sizes = {"vocab_size": SYMBOLS, "num_hidden_layers": 1, "first_k_dense_replace": 0}
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **FAMILIES[family].config | sizes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    head = heads.new_head(model)
    head.mtp_block.load_state_dict(model.model.layers[0].state_dict())
    untrained = copy.deepcopy(head)
    train(model, head, steps=150)
    prompts = sentences(24, 6).tolist()

    def run(folder, *flags):
        with Daemon(folder, *flags) as daemon:
            samples = [
                essence(daemon.sample(prompt, seed=seed, max_tokens=18, ignore_eos=True))
                for seed, prompt in enumerate(prompts)
            ]
            drafted, accepted = counts(daemon) if flags else (1, 0)
        return samples, accepted / drafted

    folders = [
        heads.save(tmp_path / name, family, model, each)
        for name, each in [("trained", head), ("untrained", untrained)]
    ]
    plain, _ = run(folders[0])
    (samples, rate), (others, chance) = (run(folder, mtp_flag(2)) for folder in folders)
    record_property("acceptance", [rate, chance])
    assert samples == others == plain
    assert rate > 0.6
    assert chance < 0.3


@pytest.mark.parametrize(
    ("family", "most", "block", "chunk", "ranks"),
    and_the_rest(
        [
            ("glm4_moe", 1, 16, 2048, 1),
            ("glm4_moe", 4, 1, 9, 2),
            ("deepseek_v3", 2, 16, 64, 2),
            ("qwen3_5_moe", 3, 4, 33, 2),
        ],
        *(3, 5, 33, 1),
        among=MTP_FAMILIES,
    ),
)
def test_random_traffic_equals_each_seed_alone(with_head, family, most, block, chunk, ranks):
    folder = with_head(family, favour=True)
    flags = [mtp_flag(most), f"--block-size={block}", f"--num-kv-blocks={160 // block}"]
    flags += [f"--max-num-batched-tokens={chunk}", "--threads=1"]
    flags += [f"--expert-parallel-size={ranks}"] if ranks > 1 else []
    if FAMILIES[family].is_recurrent:
        flags += ["--max-num-seqs=8", "--num-state-snapshots=3"]
    with (
        Daemon(folder, "--enable-rl", *flags) as loaded,
        Daemon(folder, "--enable-rl", "--threads=1", COLD) as cold,
    ):
        requests = list(traffic(block, 60, longest_prompt=60, longest_output=40))
        assert_load_changes_nothing(loaded, cold, requests)
        assert_some_drafts_were_right(loaded)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("glm4_moe", ["--expert-parallel-size=2"]),
        ("glm_moe_dsa", []),
        ("qwen3_5_moe", []),
        ("qwen3_5_moe", ["--tensor-parallel-size=2", "--expert-parallel-size=2"]),
    ],
)
def test_random_traffic_on_emulated_cuda(with_head, family, ranks):
    folder = with_head(family, cuda_sizes=True, favour=True)
    flags = ["--block-size=4", "--num-kv-blocks=10", "--max-num-batched-tokens=19", *ranks]
    with (
        emulated(folder, "--enable-rl", mtp_flag(2), *flags) as loaded,
        Daemon(folder, "--enable-rl", "--arithmetic=hopper", "--threads=1", COLD) as cold,
    ):
        requests = list(traffic(0, 16, longest_prompt=24, longest_output=12))
        assert_load_changes_nothing(loaded, cold, requests)
        assert_some_drafts_were_right(loaded)
