"""The precision switches in MLA and compressed attention."""

from dataclasses import asdict

import numpy as np
import pytest
import torch

from tests.e2e import checkpoints
from tests.e2e.checkpoints import VOCAB, random_tokens
from tests.e2e.sparse_formulas import CompressedFormulas, MlaFormulas
from tests.families.deepseek_v4 import HEAVY, SLIDING, SPARSE
from tests.harness.daemon import Daemon

KINDS = ["mla", SLIDING, SPARSE, HEAVY]
TOKENS = random_tokens(15)  # past the window, three sparse entries and two heavy ones
SMALL = {"num_hidden_layers": 1, "hidden_size": 20, "rope_parameters": None}


def write_layer(folder, kind, **options):
    if kind == "mla":
        return checkpoints.write(folder, "deepseek_v3", **SMALL | options)
    compressed = {
        "layer_types": [kind],
        "num_hash_layers": 0,
        "num_attention_heads": 3,
        "compress_rates": {SPARSE: 4, HEAVY: 6},
        "index_topk": 2,
    }
    checkpoints.write(folder / "saved", "deepseek_v4", **SMALL | compressed | options)
    return checkpoints.with_hub_names(folder / "saved", folder / "hub")


@pytest.fixture(scope="module", params=KINDS)
def layer(request, tmp_path_factory):
    formulas = MlaFormulas if request.param == "mla" else CompressedFormulas
    return write_layer(tmp_path_factory.mktemp("layer"), request.param), formulas


@pytest.mark.parametrize(
    ("flags", "env", "switches"),
    [
        ([], {}, []),
        (["--rope-fp32"], {}, ["rope_fp32"]),
        (["--swa-high-precision-norm"], {}, ["high_precision_norm"]),
        (
            [],
            {"LOCKSTEP_SWA_HIGH_PRECISION_NORM": "1", "FD_ENABLE_RL": "1"},
            ["high_precision_norm", "rope_fp32", "moe_gate_fp32"],
        ),
    ],
)
def test_logits_follow_the_stated_formula(layer, flags, env, switches):
    folder, formulas = layer
    with Daemon(folder, *flags, env=env) as daemon:
        logits = torch.tensor(daemon.score(TOKENS, return_logits=True).logits).reshape(-1, VOCAB)

    def agrees(**settings):
        return torch.equal(logits, formulas(**settings).logits(folder, TOKENS[:-1]))

    expected = asdict(formulas()) | dict.fromkeys(switches, True)
    assert agrees(**expected)
    for name, on in expected.items():
        irrelevant = name == "moe_gate_fp32" and formulas is MlaFormulas
        assert agrees(**expected | {name: not on}) == irrelevant, name


@pytest.mark.parametrize("kind", KINDS)
def test_the_high_precision_norm_is_closer_to_fp64(tmp_path, kind, record_property):
    """Every expert and entry is chosen, so that no flipped choice drowns the roundings."""
    options = {} if kind == "mla" else {"index_topk": 99, "n_routed_experts": 3}
    folder = write_layer(tmp_path, kind, **options)
    texts = [random_tokens(256, seed) for seed in range(32)]
    model = checkpoints.load_in_transformers(folder, torch.float64)
    exact = np.array([checkpoints.transformers_logprobs(model, tokens) for tokens in texts])

    def error(*flags):
        with Daemon(folder, "--lm-head-fp32", *flags) as daemon:
            return np.abs([daemon.score(tokens).logprobs for tokens in texts] - exact).mean()

    ratio = error("--swa-high-precision-norm") / error()
    record_property("error_ratio", float(ratio))
    assert ratio < 1
