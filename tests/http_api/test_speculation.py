"""Through every API, a daemon that speculates replies as one that does not, and counts drafts."""

import itertools

import numpy as np
import pytest

import lockstep
from lockstep import _api
from lockstep._replicas.continuation import Continuation, joined
from tests.e2e.calls import join
from tests.harness.daemon import TIMEOUT
from tests.http_api.repeating_model import ALWAYS_DRAFT, CONTEXT, SENTENCE, write
from tests.http_api.wire import MODEL, SGLANG, WAYS, Server, essence, request_for
from tests.python.updates import retrained
from tests.replicas.fleet import exact, whole

pytestmark = pytest.mark.quick

TEXT = SENTENCE * 2 + "q"
COUNTS = "drafts", "draft_tokens", "accepted_tokens"
ENDLESS = {"seed": 1, "ignore_eos": True}
GROUP = {"n": 3, "seed": 1, "max_tokens": 60}
# Greedy drafts are all right, so a step gives six tokens. These stops end at each of its places.
STOPS = ["ick", "ck ", "k b", " br", "bro", "row", "x€", "€j"]


@pytest.fixture(scope="module")
def repeating(tmp_path_factory):
    return write(tmp_path_factory.mktemp("repeating"))


@pytest.fixture(scope="module")
def plain(repeating):
    with Server(repeating, "--enable-rl") as server:
        yield server


@pytest.fixture(scope="module")
def drafting(repeating):
    with Server(repeating, "--enable-rl", ALWAYS_DRAFT) as server:
        yield server


@pytest.fixture(scope="module")
def prompt(plain):
    return list(plain.call("Tokenize", text=TEXT).token_ids)


def client_of(server):
    return lockstep.Client(server.address, timeout=TIMEOUT)


def metrics(server):
    server.wait_until_idle()
    return np.array([server.metric(f"spec_decode_num_{name}_total") for name in COUNTS])


def encoded(completions):
    return [each.SerializeToString() for each in completions]


def summed(replies):
    every = [counts for reply in replies for counts in reply.draft_counts]
    return [sum(getattr(counts, name) for counts in every) for name in COUNTS]


@pytest.mark.parametrize("rpc", ["Generate", "GenerateStream"])
def test_completions_keep_their_bytes_and_the_counts_are_the_metrics(plain, drafting, rpc):
    request = {
        "prompt": TEXT,
        "sampling": GROUP | {"top_p": 0.99},
        "logprobs_mode": "LOGPROBS_MODE_PROCESSED",
        "top_logprobs": 2,
        "return_routed_experts": True,
    }
    before, call = metrics(drafting), drafting.start(rpc, **request)
    replies = [call.result()] if rpc == "Generate" else list(call)
    drafts, tokens, accepted = metrics(drafting) - before
    assert summed(replies) == [drafts, tokens, accepted]
    assert drafts < accepted < tokens
    for reply in replies:
        counted = [each.index for each in reply.draft_counts]
        assert counted == [each.index for each in reply.completions if each.index in counted]
    assert encoded(join(replies)) == encoded(plain.call("Generate", **request).completions)


def test_a_stream_never_divides_a_steps_tokens(drafting):
    # With many samples, a write often ends while a step's tokens are being delivered.
    sampling = {"temperature": 0, "n": 32, "max_tokens": 1 + 6 * 200}
    messages = list(drafting.start("GenerateStream", prompt=TEXT, sampling=sampling))
    assert summed(messages) == [32 * 200, 32 * 1000, 32 * 1000]
    pieces = [piece for each in messages for piece in each.completions]
    for index in range(32):
        ends = itertools.accumulate(len(each.token_ids) for each in pieces if each.index == index)
        assert {end % 6 for end in ends} == {1}


def test_a_request_turns_speculation_off_for_itself_alone(drafting):
    with client_of(drafting) as client:
        switches = [{"speculate": each, "seed": 1} for each in (False, True, None)]
        off, on, unset = client.generate_batch([TEXT] * 3, per_prompt=switches, max_tokens=60)
    assert off.draft_counts == []
    assert on.draft_counts[0].accepted_tokens > 0 < unset.draft_counts[0].accepted_tokens
    assert exact(off) == exact(on) == exact(unset)


def test_a_client_of_replicas_joins_the_counts(drafting):
    with lockstep.Client([drafting.address], timeout=TIMEOUT) as client:
        before = metrics(drafting)
        reply = client.generate(TEXT, **GROUP)
    assert [each.index for each in reply.draft_counts] == [0, 1, 2]
    assert summed([reply]) == list(metrics(drafting) - before)


def test_a_sample_that_another_replica_continues_keeps_its_own_counts():
    def news(index, accepted):
        counts = {"index": index, "drafts": 1, "draft_tokens": 4, "accepted_tokens": accepted}
        tokens = {"index": index, "token_ids": [7] * (accepted + 1)}
        return _api.message("GenerateResponse", completions=[tokens], draft_counts=[counts])

    group = Continuation(_api.message("GenerateRequest", sampling={"n": 3}))
    # The second replica knows the sample as the only one of a request.
    reply = joined([group.absorb(news(2, 3), 0, 0), group.absorb(news(0, 1), 2, 0)])
    assert [each.index for each in reply.draft_counts] == [2]
    assert summed([reply]) == [2, 8, 4]


@pytest.mark.parametrize("keep_stop", [False, True])
def test_a_stop_among_accepted_drafts_ends_the_sample_there(plain, drafting, prompt, keep_stop):
    rules = [{"stop": [stop]} for stop in STOPS] + [{"stop_token_ids": [t]} for t in prompt[2:9]]
    rules += [{"max_tokens": most} for most in range(2, 9)] + [{"stop": ["ick"], "min_tokens": 5}]
    cut_short = 0
    for rule in rules:
        sampling = {"temperature": 0, "seed": 1, "max_tokens": 60, "keep_stop": keep_stop} | rule
        request = {"prompt": TEXT, "sampling": sampling, "return_routed_experts": True}
        messages = list(drafting.start("GenerateStream", **request))
        _, tokens, accepted = summed(messages)
        cut_short += 0 < accepted < tokens
        assert encoded(join(messages)) == encoded(plain.call("Generate", **request).completions)
    assert cut_short > 8


def text_of(surface, events):
    if surface == SGLANG:
        return events[-1]["text"]
    return "".join(choice.get("text", "") for event in events for choice in event["choices"])


@pytest.mark.parametrize(("surface", "stream"), WAYS)
def test_http_replies_are_equal_too(plain, drafting, prompt, surface, stream):
    before = metrics(drafting)
    for sampling in [{"temperature": 1}, *({"temperature": 0, "stop": [each]} for each in STOPS)]:
        body = request_for(surface, stream, prompt, seed=1, max_tokens=60, **sampling)
        replies = [server.post(surface, body) for server in (plain, drafting)]
        expected, got = replies if stream else ([each] for each in replies)
        assert essence(surface, got) == essence(surface, expected)
        assert text_of(surface, got) == text_of(surface, expected)
    assert all(metrics(drafting) > before)


@pytest.mark.parametrize("stream", [False, True])
def test_so_are_chats(plain, drafting, stream):
    def chat(server, **sampling):
        body = {"model": MODEL, "messages": [{"role": "user", "content": TEXT}], "stream": stream}
        body |= {"seed": 1, "max_tokens": 60, "logprobs": True, "top_logprobs": 2} | sampling
        reply = server.post("/v1/chat/completions", body)
        choices = [each["choices"][0] for each in (reply if stream else [reply])]
        text = "".join(each["delta" if stream else "message"]["content"] for each in choices)
        entries = [e for each in choices if each["logprobs"] for e in each["logprobs"]["content"]]
        return text, entries, choices[-1]["finish_reason"]

    before = metrics(drafting)
    assert chat(drafting) == chat(plain)
    for stop in STOPS:
        text, *_ = got = chat(drafting, temperature=0, stop=stop)
        assert got == chat(plain, temperature=0, stop=stop)
        assert text == SENTENCE[1 : SENTENCE.index(stop)]
    assert all(metrics(drafting) > before)


@pytest.mark.parametrize("stream", [False, True])
def test_sglangs_meta_info_counts_each_samples_drafts(plain, drafting, prompt, stream):
    def metas(server, **sampling):
        reply = server.post(SGLANG, request_for(SGLANG, stream, prompt, **sampling))
        every = [each["meta_info"] for each in (reply if isinstance(reply, list) else [reply])]
        return [each for each in every if each["finish_reason"]]

    assert not any(key.startswith("spec_") for meta in metas(plain, **GROUP) for key in meta)
    names = "spec_draft_token_num", "spec_accept_token_num", "spec_verify_ct"
    [greedy] = metas(drafting, temperature=0, max_tokens=1 + 6 * 4)
    assert [greedy[name] for name in names] == [20, 20, 1 + 4]
    before, group = metrics(drafting), metas(drafting, **GROUP)
    totals = [sum(meta[name] for meta in group) for name in names[:2]]
    assert totals == list(metrics(drafting) - before)[1:]
    assert all(0 < meta["spec_accept_token_num"] < 60 for meta in group)


def endless(client, **options):
    """A stream, and its pieces up to one in which a draft was accepted."""
    stream = client.stream(TEXT, max_tokens=CONTEXT - 100, request_id="long", **ENDLESS, **options)
    return stream, until(stream, lambda piece: any(c.accepted_tokens for c in piece.draft_counts))


def until(stream, condition):
    pieces = [next(stream)]
    while not condition(pieces[-1]):
        pieces.append(next(stream))
    return pieces


def in_bits(sample, start=0, end=None):
    return sample.token_ids[start:end], sample.logprobs[start:end].tobytes()


@pytest.mark.parametrize("ending", ["abort", "pause"])
def test_an_aborted_sample_has_only_verified_tokens(plain, drafting, ending):
    with client_of(drafting) as client, client_of(plain) as reference:
        stream, pieces = endless(client, return_routed_experts=True)
        client.abort("long") if ending == "abort" else client.pause("abort")
        [sample] = whole([*pieces, *stream]).completions
        client.resume()
        options = ENDLESS | {"max_tokens": len(sample.token_ids), "return_routed_experts": True}
        [expected] = reference.generate(TEXT, **options).completions
    assert sample.finish_reason == "abort"
    assert in_bits(sample) == in_bits(expected)
    assert exact(sample.routed_experts) == exact(expected.routed_experts)


def test_a_paused_stream_has_every_token_that_was_sampled(drafting):
    with client_of(drafting) as client:
        drafting.wait_until_idle()
        before = drafting.metric("generation_tokens_total")
        stream, pieces = endless(client)
        client.pause("keep")
        sampled = drafting.metric("generation_tokens_total") - before
        arrived = sum(len(piece.completions[0].token_ids) for piece in pieces)
        while arrived < sampled:
            arrived += len(next(stream).completions[0].token_ids)
        client.abort("long")
        client.resume()
        assert [piece.completions[0].token_ids for piece in stream] == [[]]


def test_a_sample_speculates_on_across_a_weight_update(repeating, plain, tmp_path, serve):
    trained = retrained(repeating, tmp_path / "trained", ["model.layers.0.self_attn.v_proj.weight"])
    client = serve(repeating, "--enable-rl", "--threads=1", ALWAYS_DRAFT)
    stream, pieces = endless(client)
    client.pause("keep")
    client.update_weights_from_disk(trained, version=2)
    client.resume()
    pieces += until(stream, lambda piece: piece.completions[0].weight_versions)
    pieces += until(stream, lambda piece: any(c.accepted_tokens for c in piece.draft_counts))
    client.abort("long")
    [sample] = whole([*pieces, *stream]).completions
    cut, length = sample.weight_versions[1].first_token, len(sample.token_ids)

    with client_of(plain) as old:
        [first] = old.generate(TEXT, max_tokens=cut, **ENDLESS).completions
    new = serve(trained, "--enable-rl", "--threads=1")
    given = ENDLESS | {"max_tokens": length, "output_token_ids": first.token_ids}
    [rest] = new.generate(TEXT, **given).completions
    assert in_bits(sample, end=cut) == in_bits(first)
    assert in_bits(sample, start=cut) == in_bits(rest)
