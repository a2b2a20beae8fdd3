"""Every surface gives gRPC's bits, and refuses a bad value."""

import json
import shutil
import subprocess

import pytest

from tests.e2e.checkpoints import bits
from tests.harness.daemon import ROOT
from tests.http_api.wire import (
    COMPLETIONS,
    MODEL,
    PROMPT,
    SGLANG,
    SHORT,
    SURFACES,
    TOKENS,
    WAYS,
    Server,
    request_for,
)

TRUNCATED = SHORT | {"temperature": 0.7, "top_k": 40, "top_p": 0.8, "min_p": 0.02}
GRPCURL = shutil.which("grpcurl") or shutil.which("grpcurl", path=ROOT / ".tools/bin")


@pytest.mark.parametrize(("surface", "stream"), WAYS)
def test_a_seed_gives_the_bits_of_grpc(server, surface, stream):
    mode = "TEMPERATURE" if surface == SGLANG else "PROCESSED"
    cases = [SHORT, TRUNCATED, SHORT | {"temperature": 0}, SHORT | {"seed": 2**63 - 1}]
    cases.append({"seed": 0, "max_tokens": 12, "min_tokens": 6, "stop_token_ids": [*range(200)]})
    for sampling in cases:
        assert server.sampled(surface, stream, **sampling) == server.expected(mode, **sampling)


@pytest.mark.parametrize(
    ("flags", "mode"),
    [
        ([], "RAW"),
        (["--logprobs-mode=processed_logprobs"], "PROCESSED"),
        (["--logprobs-mode=temperature"], "TEMPERATURE"),
        (["--logprobs-mode=raw_logprobs", "--enable-rl"], "RAW"),
    ],
)
def test_the_mode_of_logprobs_is_a_flag_for_vllm_alone(folder, flags, mode):
    with Server(folder, *flags) as server:
        modes = {n: server.expected(n, **TRUNCATED) for n in ("RAW", "TEMPERATURE", "PROCESSED")}
        assert len({str(each) for each in modes.values()}) == 3
        assert server.sampled(COMPLETIONS, **TRUNCATED) == modes[mode]
        assert server.sampled(TOKENS, **TRUNCATED) == modes[mode]
        assert server.sampled(SGLANG, **TRUNCATED) == modes["TEMPERATURE"]


@pytest.mark.parametrize("surface", SURFACES)
def test_penalties_and_biases_are_those_of_the_routes_engine(server, surface):
    """SGLang's repetition penalty spares the prompt. The biased tokens are in the prompt."""
    mode = "TEMPERATURE" if surface == SGLANG else "PROCESSED"
    biased = SHORT | {"logit_bias": {PROMPT[0]: 6.5, PROMPT[1]: 6, PROMPT[2]: -3}}
    seen = []
    for name in ("repetition_penalty", "presence_penalty", "frequency_penalty"):
        sampling = biased | {name: 1.9}
        seen.append(server.sampled(surface, **sampling))
        spares = surface == SGLANG
        assert seen[-1] == server.expected(mode, **sampling, repetition_ignores_prompt=spares)
        if name == "repetition_penalty":
            other = server.expected(mode, **sampling, repetition_ignores_prompt=not spares)
            assert seen[-1] != other
    assert len(set(map(str, seen))) == 3


@pytest.mark.parametrize("surface", SURFACES)
def test_a_bias_is_clamped_unless_sglang_would_tell_it_from_a_lower_one(server, surface):
    for bound in (-100, 100):
        beyond = SHORT | {"logit_bias": {5: bound * 1e7, 6: bound}}
        if surface == SGLANG and bound > 0:
            assert "-100 to 100" in server.refusal(surface, request_for(surface, **beyond))[1]
        else:
            within = SHORT | {"logit_bias": {5: bound, 6: bound}}
            assert server.sampled(surface, **beyond) == server.sampled(surface, **within)


@pytest.mark.parametrize("surface", SURFACES)
def test_each_spelling_of_no_top_k_is_off(server, surface):
    for top_k in (-1, 0, 2**30, 2**63 - 1):
        assert server.sampled(surface, **SHORT, top_k=top_k) == server.sampled(surface, **SHORT)


@pytest.mark.parametrize("surface", SURFACES)
def test_a_bad_value_is_refused_and_never_wrapped(server, surface):
    cases = {
        "temperature": [-1, "1", 1e300],
        "top_p": [0, 1.5],
        "top_k": [-2, 1.5, []],
        "max_tokens": [-1, 2**32 + 5],
        "n": [0, 2**32 + 1],
        "stop": [5, [5]],
        "stop_token_ids": [[2**32 + 5], ["5"]],
        "prompt": [[], [301], [-1], [2**32 + 5], [1.5], [1, "a"]],
    }
    for name, values in cases.items():
        for value in values:
            for stream in (on for each, on in WAYS if each == surface):
                body = request_for(surface, stream, **SHORT | {name: value})
                assert server.refusal(surface, body)[0] == 400, (name, value)


def test_the_model_is_named_as_it_was_given(folder, server):
    with Server(folder, name=None) as unnamed:
        for each, right, wrong in [(unnamed, str(folder), MODEL), (server, MODEL, "other")]:
            assert each.read("/v1/models")["data"][0]["id"] == right
            for surface in (COMPLETIONS, TOKENS):
                body = request_for(surface, **SHORT)
                each.post(surface, body | {"model": right})
                status, message = each.refusal(surface, body | {"model": wrong})
                assert (status, wrong in message) == (404, True)


def test_text_goes_to_tokens_and_back(server, tokenizer):
    text = "naïve 😀<|mark|>\n"
    tokens = tokenizer.encode(text).ids
    reply = server.post("/tokenize", {"model": MODEL, "prompt": text})
    assert (reply["tokens"], reply["count"]) == (tokens, len(tokens))
    assert server.post("/detokenize", {"model": MODEL, "tokens": tokens})["prompt"] == text


@pytest.mark.skipif(not GRPCURL, reason="no grpcurl: deploy/setup.sh gets it with micromamba")
def test_grpcurl_needs_only_reflection(server):
    def grpcurl(*arguments):
        command = [GRPCURL, "-plaintext", *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    services = grpcurl(server.address, "list").split()
    assert {"lockstep.v1.Inference", "lockstep.v1.Control"} <= set(services)
    body = json.dumps({"prompt_token_ids": PROMPT, "sampling": TRUNCATED})
    reply = grpcurl("-d", body, server.address, "lockstep.v1.Inference/Generate")
    [sample] = json.loads(reply)["completions"]
    sampled = sample.get("token_ids") or sample["tokenIds"], bits(sample["logprobs"])
    assert sampled == server.expected("TEMPERATURE", **TRUNCATED)
