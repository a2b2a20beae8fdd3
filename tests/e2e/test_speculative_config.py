"""What --speculative-config accepts, what it refuses, and where its value shows."""

import json

import pytest

from lockstep import SpeculativeConfig
from tests.e2e.test_cli import lockstep
from tests.e2e.test_startup_errors import failure
from tests.mtp import heads
from tests.parallel.test_faults import refusal

pytestmark = pytest.mark.quick

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


def flag(config):
    return f"--speculative-config={config if isinstance(config, str) else json.dumps(config)}"


@pytest.mark.parametrize(
    ("config", "resolved"),
    [
        (NGRAM, (3, True, 1, 8)),
        (
            NGRAM | {"adaptive": False, "prompt_lookup_min": 2, "prompt_lookup_max": 64},
            (3, False, 2, 64),
        ),
        (NGRAM | {"method": "ngram_gpu", "prompt_lookup_max": 4}, (3, True, 4, 4)),
        (
            {"model": "[ngram]", "num_speculative_tokens": 16, "prompt_lookup_min": 9},
            (16, True, 9, 9),
        ),
        (
            NGRAM
            | {"revision": None, "enforce_eager": True, "rejection_sample_method": "standard"},
            (3, True, 1, 8),
        ),
    ],
)
def test_vllms_spellings_and_defaults_show_in_the_info(serve, checkpoint, config, resolved):
    info = serve(checkpoint("qwen3_moe"), flag(config)).info()
    assert info.speculative_config == SpeculativeConfig("ngram", *resolved)


def test_an_older_name_of_mtp_drafts_one_token_by_default(serve, tmp_path):
    folder = heads.write(tmp_path, "glm4_moe")
    info = serve(folder, flag({"method": "glm4_moe_mtp"})).info()
    assert info.speculative_config == SpeculativeConfig("mtp", 1, True, 0, 0)


def test_the_variable_may_come_from_a_windows_file_and_the_flag_wins(serve, checkpoint):
    env = {"LOCKSTEP_SPECULATIVE_CONFIG": f"\ufeff{json.dumps(NGRAM)}\r"}
    alone = serve(checkpoint("qwen3_moe"), env=env)
    assert "ngram, up to 3 draft tokens" in lockstep(alone.daemon.address, "info").stdout
    both = serve(checkpoint("qwen3_moe"), flag(NGRAM | {"num_speculative_tokens": 5}), env=env)
    assert both.info().speculative_config.num_speculative_tokens == 5


def test_without_the_flag_nothing_is_drafted_and_the_switch_is_harmless(serve, checkpoint):
    client = serve(checkpoint("qwen3_moe"))
    assert client.info().speculative_config is None
    assert client.generate([1, 2] * 8, max_tokens=8, speculate=True).draft_counts == []
    for name in ("drafts", "draft_tokens", "accepted_tokens"):
        assert client.daemon.metric(f"spec_decode_num_{name}_total") == 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("ngram", 'expected JSON such as {"method": "ngram"'),
        ("{'method': 'ngram'}", "expected JSON such as"),
        ({}, 'method is not given; expected "ngram", or "mtp"'),
        (NGRAM | {"method": "eagle3"}, 'method is "eagle3"; expected "ngram", or "mtp"'),
        (NGRAM | {"method": 1}, "method is 1; expected a string"),
        ({"model": "org/small", "num_speculative_tokens": 3}, "Separate draft models are not"),
        ({"method": "qwen3_next_mtp", "model": "org/head"}, 'model is "org/head"; leave it out'),
        ({"method": "ngram"}, "num_speculative_tokens is not given; ngram needs it"),
        (NGRAM | {"num_speculative_tokens": 0}, "num_speculative_tokens is 0; expected an integer"),
        (NGRAM | {"num_speculative_tokens": 2.5}, "num_speculative_tokens is 2.5; expected"),
        (NGRAM | {"num_speculative_tokens": 17}, "num_speculative_tokens is 17; the limit is 16"),
        (NGRAM | {"prompt_lookup_max": 65}, "prompt_lookup_max is 65; the limit is 64"),
        (
            NGRAM | {"prompt_lookup_min": 5, "prompt_lookup_max": 4},
            "prompt_lookup_min is 5; expected at most prompt_lookup_max, 4",
        ),
        (NGRAM | {"adaptive": "no"}, 'adaptive is "no"; expected true or false'),
        (NGRAM | {"rejection_sample_method": "synthetic"}, 'is "synthetic"; leave it out'),
        ({"method": "ngram", "num_tokens": 3}, "num_tokens is 3; leave it out; the keys are"),
    ],
)
def test_a_bad_config_is_refused_before_the_model_is_looked_for(config, message):
    line = failure("absent", flag(config))
    assert "--speculative-config: " in line
    assert message in line


def test_ranks_refuse_different_configs(checkpoint):
    message = refusal(checkpoint("qwen3_moe"), second=[flag(NGRAM)])
    assert message.startswith('--speculative-config: rank 1 has {"method": "ngram", "num_spec')
    assert message.endswith("rank 0 has none")
