"""Where the turns of TRL's trainer end: at a stop string, the budget or the context."""

from unittest import mock

import pytest

from tests.python.trl_runs import (
    EQUAL_BITS,
    SHORT_TURNS,
    logged,
    make_trainer,
    mean_id,
    with_tools,
    write_model,
)

BATCH = {"per_device_train_batch_size": 16, "max_steps": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


def test_a_stop_id_takes_no_token_from_a_tools_result(folder, serve, tmp_path):
    client = serve(folder, "--enable-rl")
    messages = [{"role": "tool", "name": "echo", "content": "x"}]

    def suffix(**options):
        trainer = make_trainer(folder, client, tmp_path, own=with_tools(folder), **options)
        return trainer._get_tool_suffix_ids(messages)

    whole = suffix()
    assert suffix(generation_kwargs={"stop_token_ids": whole[:1]}) == whole


def train(trainer):
    """Returns the batch of its one step, and the prompts and max_tokens of each turn."""
    client = trainer.client
    with (
        mock.patch.object(trainer, "_compute_loss", wraps=trainer._compute_loss) as loss,
        mock.patch.object(client, "generate_batch", wraps=client.generate_batch) as generate,
    ):
        trainer.train()
    assert logged(trainer, EQUAL_BITS) == [1]
    turns = [
        [(ids, own["max_tokens"]) for ids, own in zip(*args, kwargs["per_prompt"], strict=True)]
        for args, kwargs in generate.call_args_list
    ]
    return loss.call_args.args[1], turns


@pytest.mark.parametrize("name", ["stop", "stop_strings"])
def test_a_stop_string_ends_a_completion_which_is_not_taken_for_truncated(
    folder, serve, tmp_path, name
):
    seen = []

    def reward(completions, completion_ids, **_):
        seen[:] = zip(completions, completion_ids, strict=True)
        return mean_id(completion_ids)

    def run(**options):
        sizes = BATCH | {"per_device_train_batch_size": 32, "max_completion_length": 4}
        sizes["prompts"] = 16
        trainer = make_trainer(folder, client, tmp_path, reward, top_k=2, **sizes, **options)
        return trainer, train(trainer)[0]

    client = serve(folder, "--enable-rl")
    trainer, _ = run()
    free = [ids for _, ids in seen]
    text = trainer.processing_class.decode
    # Two tokens from within one sample, the second of which is also the last of another.
    stop = next(
        ids[i : i + 2]
        for ids in free
        for i in range(len(ids) - 2)
        if len(pair := text(ids[i : i + 2])) == 2 and pair.isascii()
        if any(other[-1] == ids[i + 1] and pair not in text(other) for other in free)
    )
    trainer, batch = run(generation_kwargs={name: text(stop)}, mask_truncated_completions=True)
    ended = [text(stop) in text(ids) or ids[-1] == 256 for ids in free]
    for (completion, ids), whole in zip(seen, free, strict=True):
        assert ids == whole[: len(ids)]
        assert completion.endswith(text(stop)) if text(stop) in text(whole) else ids == whole
    trained = batch["rollout_index"][batch["completion_mask"].any(1)]
    assert sorted(trained.tolist()) == [i for i, each in enumerate(ended) if each]
    assert logged(trainer, "completions/clipped_ratio") == [1 - sum(ended) / len(ended)]


@pytest.mark.parametrize(
    ("budget", "spare_context", "truncation"),
    [(150, 1000, {"top_k": 250}), (1000, 150, {}), (None, 150, {"min_p": 1e-9})],
    ids=["the budget", "the context", "no budget"],
)
def test_tool_calls_go_on_until_there_is_no_room(
    folder, serve, tmp_path, budget, spare_context, truncation
):
    own = with_tools(folder)
    shortest = own["processing_class"].apply_chat_template(
        own["train_dataset"][0]["prompt"], own["tools"], add_generation_prompt=True
    )["input_ids"]
    context = len(shortest) + spare_context
    client = serve(folder, "--enable-rl", f"--max-model-len={context}")
    options = BATCH | SHORT_TURNS | truncation | {"max_completion_length": budget}
    unanswered = []

    def reward(completions, completion_ids, **_):
        unanswered.extend(each for each in completions if each[-1].get("tool_calls"))
        return mean_id(completion_ids)

    trainer = make_trainer(folder, client, tmp_path, reward, own=own, **options)
    batch, (first, *later) = train(trainer)

    assert len(later) >= 2
    assert logged(trainer, "tools/failure_frequency") == [0]
    for ids, max_tokens in [each for turn in [first, *later] for each in turn]:
        [prompt] = {len(prompt) for prompt, _ in first if ids[: len(prompt)] == prompt}
        assert max_tokens == min(prompt + (budget or context), context) - len(ids)
    lengths = batch["completion_mask"].sum(1)
    room = (context - batch["prompt_mask"].sum(1)).clamp(max=budget or context)
    assert (lengths <= room).all()
    assert unanswered  # Their results did not fit.
    assert (batch["tool_mask"] == 0).any()
    assert trainer.model.config.max_position_embeddings == 2048


def test_a_prompt_that_fills_the_context_is_named(folder, serve, tmp_path):
    client = serve(folder, "--enable-rl", "--max-model-len=2")
    with pytest.raises(ValueError, match=r"a prompt has \d tokens, .* --max-model-len of 2"):
        make_trainer(folder, client, tmp_path).train()
