"""TRL's trainer on folders like those of Qwen3.5's and gpt-oss's releases."""

import datasets
import peft
import pytest
import torch
import transformers

from lockstep.torch import align, weight_hash
from tests.e2e.checkpoints import write_mxfp4
from tests.python.equality import load
from tests.python.multimodal import write_multimodal
from tests.python.trl_ranks import Job, assert_served, is_sharded, on_two_ranks
from tests.python.trl_runs import (
    EACH_STEP,
    EQUAL_BITS,
    assert_same_weights,
    logged,
    make_trainer,
    with_tools,
    write_model,
)

RUN = {"max_steps": 2, "model_init_kwargs": {"dtype": "bfloat16"}, "beta": 0.1}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}


@pytest.mark.parametrize(
    ("family", "write", "text_only"),
    [
        ("qwen3_5_moe", write_multimodal, False),
        ("qwen3_5_moe", write_multimodal, True),
        ("gpt_oss", write_mxfp4, False),
    ],
)
def test_it_trains_resumes_and_saves_what_both_sides_load(
    serve, tmp_path, family, write, text_only
):
    folder, out = write_model(tmp_path / "model", family, write), tmp_path / "out"
    client = serve(folder, "--enable-rl", "--dequantize")
    (folder / "preprocessor_config.json").write_text("{}")
    initial = client.info().weight_hash

    def train(checkpoint=None):
        own = {"model": load(folder)} if text_only else {}
        trainer = make_trainer(folder, client, out, own=own, **RUN | EACH_STEP | SYNCED)
        trainer.train(checkpoint)
        return trainer

    trainer = train()
    assert logged(trainer, EQUAL_BITS) == [1, 1]
    assert logged(trainer, "kl")[0] == 0
    assert_same_weights(train(str(out / "checkpoint-1")), trainer)

    trainer.save_model(saved := tmp_path / "saved")
    assert (saved / "preprocessor_config.json").exists() == hasattr(trainer.model.model, "visual")
    expected = weight_hash(trainer.model)
    assert serve(saved, "--enable-rl").info().weight_hash == expected != initial
    for cls in type(trainer.model), transformers.AutoModelForCausalLM:
        assert weight_hash(align(cls.from_pretrained(saved, dtype=torch.bfloat16))) == expected


def test_beside_a_vision_tower_tools_work_and_an_image_is_an_error(serve, tmp_path):
    folder = write_model(tmp_path / "model", "qwen3_5", write_multimodal)
    client, own = serve(folder, "--enable-rl"), with_tools(folder)
    trainer = make_trainer(folder, client, tmp_path, own=own, max_steps=1, max_completion_length=60)
    trainer.train()
    assert logged(trainer, EQUAL_BITS) == [1]
    assert logged(trainer, "tools/call_frequency")[0] > 0

    rows = [{"prompt": [{"role": "user", "content": "Hi"}], "image": "cat.png"}] * 4
    own["train_dataset"] = datasets.Dataset.from_list(rows)
    with pytest.raises(ValueError, match="holds an image"):
        make_trainer(folder, client, tmp_path, own=own).train()


def train_on_a_rank(_rank, job):
    lora = {"peft_config": peft.LoraConfig(r=2, target_modules="all-linear")}
    for own in {}, lora:
        assert_served(trainer := job.train(own=own), "1")
    model, seen = trainer.model.get_base_model(), []
    parts = model.lm_head, model.model.visual
    with model.lm_head.register_forward_hook(lambda *_: seen.extend(map(is_sharded, parts))):
        trainer.model(input_ids=torch.zeros(1, 1, dtype=torch.long))
    assert seen == [False, True]


def test_fsdp2_never_gathers_a_vision_tower(serve, tmp_path):
    folder = write_model(tmp_path / "model", "qwen3_5_moe", write_multimodal)
    address = serve(folder, "--enable-rl").daemon.address
    job = Job(
        folder, tmp_path / "out", [address] * 2, bf16=True, fsdp=True, **RUN | {"max_steps": 1}
    )
    on_two_ranks(train_on_a_rank, tmp_path, job)
