"""Client and AsyncClient, against what the raw RPCs return."""

import asyncio
import pickle

import numpy as np
import pytest
import transformers
import trustme

import lockstep
from tests.e2e.calls import ENDLESS, LONG, PROMPT
from tests.e2e.checkpoints import VOCAB, bits, byte_tokenizer
from tests.harness.daemon import Daemon
from tests.python.equality import load

pytestmark = pytest.mark.quick

CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def test_a_generation_holds_the_rpcs_fields_in_their_shapes(client, daemon):
    sampling = LONG | {"seed": 0, "n": 2, "top_k": 5}
    fields = {"top_logprobs": 3, "return_routed_experts": True}
    reply = client.generate(np.array(PROMPT), logprobs_mode="processed", **sampling, **fields)
    raw = daemon.call(
        "Generate", prompt_token_ids=PROMPT, sampling=sampling, logprobs_mode=2, **fields
    )
    assert reply.prompt_token_ids == PROMPT
    for sample, expected in zip(reply.completions, raw.completions, strict=True):
        assert (sample.token_ids, sample.seed) == (expected.token_ids, expected.seed)
        assert bits(sample.logprobs) == bits(expected.logprobs)
        assert sample.routed_experts.shape == (35, 2, 3)
        assert sample.routed_experts.ravel().tolist() == expected.routed_experts
        assert sample.top_token_ids.shape == sample.top_logprobs.shape == (30, 3)
        assert np.array_equal(sample.kept_token_ids, np.reshape(expected.kept_token_ids, (30, 5)))
        assert sample.weight_versions == [
            lockstep.WeightSpan(0, "initial", client.info().weight_hash)
        ]
    assert client.score(PROMPT, return_logits=True).logits.shape == (5, VOCAB)


def test_a_batch_gives_each_prompt_its_own_seed(client):
    first, second = client.generate_batch([PROMPT, PROMPT], seed=4, **LONG)
    assert first.completions[0].token_ids != second.completions[0].token_ids
    deltas = client.stream(PROMPT, seed=second.completions[0].seed, **LONG)
    streamed = [token for delta in deltas for token in delta.completions[0].token_ids]
    assert streamed == second.completions[0].token_ids


def test_batches_with_neighbouring_seeds_share_no_random_stream(client, daemon):
    batches = [client.generate_batch([PROMPT] * 8, seed=step, n=2, **LONG) for step in range(4)]
    samples = [sample for batch in batches for group in batch for sample in group.completions]
    assert len({sample.seed for sample in samples}) == 64
    assert len({tuple(sample.token_ids) for sample in samples}) == 64
    again = client.generate_batch([PROMPT] * 8, seed=np.int64(3), n=2, **LONG)
    assert again[-1].completions[-1].seed == samples[-1].seed
    for sample in samples[-3:]:
        [alone] = client.generate(PROMPT, seed=sample.seed, **LONG).completions
        raw = daemon.sample(PROMPT, seed=sample.seed, **LONG)
        assert alone.token_ids == raw.token_ids == sample.token_ids


def test_a_top_k_of_minus_one_is_off(client):
    off, unset = (client.generate(PROMPT, seed=1, top_k=k, **LONG) for k in (-1, None))
    assert off.completions[0].token_ids == unset.completions[0].token_ids
    with pytest.raises(lockstep.InvalidRequestError, match="top_k"):
        client.generate(PROMPT, top_k=-2)


def test_a_batch_of_scores_equals_each_alone(client):
    sequences = [PROMPT, PROMPT[:2], PROMPT[::-1]]
    scores = client.score_batch(sequences, temperature=0.5)
    alone = [client.score(each, temperature=0.5) for each in sequences]
    assert [bits(each.logprobs) for each in scores] == [bits(each.logprobs) for each in alone]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(),
        pad_token="#",
        padding_side="left",
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    )


@pytest.mark.parametrize("form", [{}, {"return_tensors": "pt"}, {"return_tensors": "np"}])
def test_what_apply_chat_template_returns_is_a_prompt(client, tokenizer, form):
    chats = [CHAT, [{"role": "user", "content": "Hi"}]]
    expected = [tokenizer.encode(chat[0]["content"]) for chat in chats]
    each = [tokenizer.apply_chat_template(chat, **form) for chat in chats]
    bare = tokenizer.apply_chat_template(CHAT, return_dict=False, **form)
    for one in (each[0], bare):
        assert client.generate(one, max_tokens=1).prompt_token_ids == expected[0]
        assert bits(client.score(one).logprobs) == bits(client.score(expected[0]).logprobs)
    for batch in (each, tokenizer.apply_chat_template(chats, padding=True, **form)):
        groups = client.generate_batch(batch, max_tokens=1)
        assert [group.prompt_token_ids for group in groups] == expected
        assert [len(score.logprobs) for score in client.score_batch(batch)] == [29, 1]


def test_one_prompt_for_a_batch_or_several_for_one_is_named(client, tokenizer):
    for call, given, message in [
        (client.generate_batch, CHAT, "got one chat"),
        (client.generate_batch, "Hi", "got one string"),
        (client.generate_batch, PROMPT, "the token ids of one"),
        (client.generate_batch, tokenizer.apply_chat_template(CHAT), "the token ids of one"),
        (client.score_batch, np.array(PROMPT), "the token ids of one"),
        (client.generate, [PROMPT, PROMPT], "use generate_batch"),
        (client.generate, ["Hi", "Ho"], "use generate_batch"),
        (client.generate, CHAT[0], "a chat is a list of messages"),
        (client.score, "Hi", "tokenize it first"),
    ]:
        with pytest.raises(TypeError, match=message):
            call(given)


def test_errors_carry_the_servers_message_and_leave_nothing_running(client, daemon):
    with pytest.raises(lockstep.InvalidRequestError, match=r"^prompt_token_ids: token 0") as caught:
        client.generate_batch([PROMPT, [VOCAB]], **ENDLESS)
    assert pickle.loads(pickle.dumps(caught.value)).code == "INVALID_ARGUMENT"
    stream = client.stream(PROMPT, **ENDLESS)
    next(stream)
    stream.close()
    finished = daemon.metric("request_success_total")
    daemon.wait_until_idle()
    assert daemon.metric("request_success_total") - finished < ENDLESS["n"] / 2

    with pytest.raises(TypeError, match="max_new_tokens"):
        client.generate(PROMPT, max_new_tokens=1)
    with pytest.raises(ValueError, match="chat template"):
        client.generate(CHAT)


def test_a_daemon_that_has_gone_is_unavailable(checkpoint):
    with Daemon(checkpoint("llama")) as daemon:
        pass
    with pytest.raises(lockstep.UnavailableError):
        lockstep.Client(daemon.address).info()


def test_a_chat_takes_the_checkpoints_template(pretrained, text_daemon):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    text = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    with lockstep.Client(text_daemon.address) as client:
        reply = client.generate(CHAT, temperature=0, max_tokens=20, stop=". ")
        assert client.detokenize(reply.prompt_token_ids) == text
        assert client.tokenize(text) == reply.prompt_token_ids
    assert "Paris" in reply.completions[0].text


def test_the_async_client_agrees_with_the_other(checkpoint, serve):
    folder = checkpoint("llama")
    plain = serve(folder, "--enable-rl")
    [expected] = plain.generate_batch([PROMPT, PROMPT], seed=0, **LONG)[1].completions

    async def use():
        async with lockstep.AsyncClient(plain.daemon.address) as client:
            endless = asyncio.create_task(client.generate(PROMPT, **ENDLESS))
            while not plain.daemon.metric("num_requests_running"):
                await asyncio.sleep(0.01)
            endless.cancel()

            await client.pause("keep")
            assert (await client.update_weights(load(folder).state_dict(), 7)).version == "7"
            await client.sleep(2)
            await client.update_weights_from_disk(folder, "disk")
            await client.wake()
            await client.resume()
            _, second = await client.generate_batch([PROMPT, PROMPT], seed=0, **LONG)
            assert second.completions[0].token_ids == expected.token_ids
            stream = client.stream(PROMPT, seed=expected.seed, **LONG)
            deltas = [each.completions[0] async for each in stream]
            assert bits(np.concatenate([d.logprobs for d in deltas])) == bits(expected.logprobs)
            _, score = await client.score_batch([PROMPT, PROMPT + expected.token_ids])
            assert (bits(score.logprobs[5:]), score.weight_version) == (
                bits(expected.logprobs),
                "disk",
            )
            with pytest.raises(lockstep.LockstepError, match="no tokenizer"):
                await client.tokenize("x")

    asyncio.run(use())
    assert plain.daemon.metric("request_failure_total") == 1


def test_tls_and_both_keys(checkpoint, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls")
    flags = [f"--tls-cert-file={tmp_path}/tls", f"--tls-key-file={tmp_path}/tls", "--enable-rl"]
    for name in ("api", "admin"):
        (tmp_path / name).write_text(f"the-{name}-key")
        flags.append(f"--{name}-key-file={tmp_path / name}")
    with Daemon(checkpoint("llama"), *flags) as daemon:
        options = {"ca_file": tmp_path / "ca", "api_key": "the-api-key\n"}
        user = lockstep.Client(daemon.address, **options)
        with pytest.raises(lockstep.LockstepError, match="admin key"):
            user.pause()
        lockstep.Client(daemon.address, admin_key="the-admin-key", **options).pause()
        assert user.info().paused
