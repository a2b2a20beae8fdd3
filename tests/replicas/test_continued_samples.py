"""GenerateRequest.output_token_ids: a sample goes on from any of its tokens with the same bits."""

import pytest

import lockstep
from lockstep._replicas.continuation import sample_seed
from tests.e2e.calls import PROMPT
from tests.e2e.checkpoints import VOCAB, bits
from tests.harness.daemon import Daemon
from tests.replicas.fleet import exact

pytestmark = pytest.mark.quick

BASE = {"seed": 5, "max_tokens": 40, "ignore_eos": True, "return_routed_experts": True}
CASES = {
    "plain": {},
    "penalties": {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 2},
    "output only": {"repetition_penalty": 3, "repetition_ignores_prompt": True},
    "kept sets": {"logprobs_mode": "processed", "top_p": 0.5, "top_logprobs": 3},
    "min_tokens": {"min_tokens": 20, "stop_token_ids": range(100), "logprobs_mode": "processed"},
}


@pytest.fixture(scope="module")
def client(old):
    with Daemon(old) as daemon, lockstep.Client(daemon.address) as connected:
        yield connected


def assert_continues_everywhere(client, options):
    """Gives the sample, and the text that each cut leaves to the continuation."""
    [sample], texts = client.generate(PROMPT, **options).completions, []
    for cut in range(1, len(sample.token_ids)):
        given = sample.token_ids[:cut]
        reply = client.generate(PROMPT, output_token_ids=given, **options)
        [rest] = reply.completions
        assert (reply.prompt_token_ids, rest.token_ids) == (PROMPT, sample.token_ids[cut:])
        assert reply.cached_tokens < len(PROMPT)
        assert bits(rest.logprobs) == bits(sample.logprobs[cut:])
        assert exact(rest.routed_experts) == exact(sample.routed_experts[len(PROMPT) + cut - 1 :])
        for name in ("top_token_ids", "top_logprobs", "kept_token_ids"):
            if (expected := getattr(sample, name)) is not None:
                assert exact(getattr(rest, name)) == exact(expected[cut:])
        assert (rest.finish_reason, rest.stop_string) == (sample.finish_reason, sample.stop_string)
        assert [span.first_token for span in rest.weight_versions] == [cut]
        assert sample.text.endswith(rest.text)
        texts.append(rest.text)
    return sample, texts


@pytest.mark.parametrize("case", CASES)
def test_a_sample_continues_from_any_token(client, case):
    sample, _ = assert_continues_everywhere(client, BASE | CASES[case])
    assert len(sample.token_ids) > 20


def test_a_character_that_the_cut_divides_comes_whole(client):
    first, second = client.tokenize("é")
    options = BASE | {"logit_bias": {first: 100, second: 100}}
    sample, texts = assert_continues_everywhere(client, options)
    pairs = list(zip(sample.token_ids, sample.token_ids[1:], strict=False))
    cut = pairs.index((first, second)) + 1
    assert sample.text == client.detokenize(sample.token_ids[: cut - 1]) + texts[cut - 1]
    assert texts[cut - 1].startswith("é")


def test_a_stop_string_is_found_across_the_cut_and_not_before_min_tokens(client):
    options = BASE | {"logit_bias": dict.fromkeys(client.tokenize("ab"), 100), "max_tokens": 200}
    [free] = client.generate(PROMPT, **options).completions
    stop = free.text[2:5]
    options |= {"stop": stop, "min_tokens": 10}
    sample, texts = assert_continues_everywhere(client, options)
    assert sample.stop_string == stop
    assert stop in sample.text
    assert texts[-1] == ""
    ended = sample.token_ids
    with pytest.raises(lockstep.InvalidRequestError, match=f"token {len(ended) - 1}, .* ends the"):
        client.generate(PROMPT, output_token_ids=ended, **options)


def test_the_prompts_log_probs_leave_the_output_out(client):
    plain = client.generate(PROMPT, prompt_logprobs=2, **BASE)
    given = plain.completions[0].token_ids[:9]
    continued = client.generate(PROMPT, prompt_logprobs=2, output_token_ids=given, **BASE)
    assert exact(continued.prompt_logprobs) == exact(plain.prompt_logprobs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 2}, "output_token_ids has 2 tokens; expected fewer than max_tokens, 2"),
        ({"output_token_ids": [1] * 5000}, "output_token_ids has 5000 tokens"),
        ({"n": 2}, "sampling.n is 2; expected 1"),
        ({"output_token_ids": [1, VOCAB]}, f"output_token_ids: token 1 is {VOCAB}"),
        ({"stop_token_ids": [7]}, "output_token_ids: token 0, which is 7, ends the sample"),
    ],
)
def test_tokens_that_no_sample_could_go_on_from_are_refused(client, options, message):
    with pytest.raises(lockstep.InvalidRequestError, match=message):
        client.generate(PROMPT, **{"output_token_ids": [7, 8]} | options)


@pytest.mark.parametrize("seed", [0, 1, 2**32, 2**64 - 1])
def test_the_client_derives_each_samples_seed_as_the_daemon_does(client, seed):
    samples = client.generate(PROMPT, seed=seed, n=50, max_tokens=0).completions
    assert [each.seed for each in samples] == [sample_seed(seed, i) for i in range(50)]
