"""TRL's trainer with LoRA on attention and on the experts."""

import peft
import pytest
import torch
import transformers

from lockstep.torch import align, weight_hash
from tests.python.lora import randomize
from tests.python.trl_ranks import Job, assert_served, on_two_ranks
from tests.python.trl_runs import (
    EACH_STEP,
    EQUAL_BITS,
    assert_same_weights,
    logged,
    make_trainer,
    weights_of,
    write_model,
)

BF16 = {"model_init_kwargs": {"dtype": "bfloat16"}}
# Checkpoints fall among a generation's steps, so a resumed run's first pass is the policy's.
RUN = {"max_steps": 3, "num_iterations": 2, "beta": 0.1}


def lora(**options):
    return peft.LoraConfig(
        r=4,
        task_type="CAUSAL_LM",
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        **options,
    )


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def trained_before(folder):
    torch.manual_seed(0)
    model = peft.get_peft_model(load(folder), lora())
    randomize(model)
    return model


def assert_only_the_adapter_learned(trainer, before):
    changed = {name for name, each in weights_of(trainer).items() if not each.equal(before[name])}
    assert changed == {name for name in before if ".default." in name}
    assert {part for name in changed for part in name.split(".")} > {"self_attn", "experts"}


def assert_adapter_loads(trainer, base, folder):
    loaded = peft.PeftModel.from_pretrained(align(load(base)), folder)
    assert weight_hash(loaded) == weight_hash(trainer.model)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("given", ["peft_config", "model"])
def test_lora_trains_with_no_mismatch_and_resumes(folder, serve, tmp_path, given):
    client = serve(folder, "--enable-rl")

    def make(**options):
        own = {"model": trained_before(folder)} if given == "model" else {"peft_config": lora()}
        options |= RUN | {"gradient_checkpointing": True}
        return make_trainer(folder, client, tmp_path, own=own, **options)

    trainer = make(**EACH_STEP)
    before = {name: each.clone() for name, each in weights_of(trainer).items()}
    trainer.train()
    assert logged(trainer, EQUAL_BITS) == [1, None, 1]
    # The reference is the model as it began: with its adapter off, or with TRL's copy of that.
    first, *later = logged(trainer, "kl")
    assert first == 0 < min(later)
    assert_only_the_adapter_learned(trainer, before)
    assert_served(trainer, "3")
    assert_adapter_loads(trainer, folder, tmp_path / "checkpoint-3")

    resumed = make()
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert_same_weights(resumed, trainer)


def test_a_run_whose_adapter_reaches_an_indexer_resumes(serve, tmp_path):
    folder = write_model(tmp_path / "model", "deepseek_v4")
    client = serve(folder, "--enable-rl")

    def make(**options):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=["q_b_proj"], task_type="CAUSAL_LM")
        own = {"model": peft.get_peft_model(load(folder), config)}
        return make_trainer(folder, client, tmp_path, own=own, beta=0.1, max_steps=2, **options)

    unbroken, resumed = make(**EACH_STEP), make()
    unbroken.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert_same_weights(resumed, unbroken)


def test_an_adapter_that_cannot_be_merged_is_refused_before_any_rollout(folder, serve, tmp_path):
    client = serve(folder, "--enable-rl")

    def make(config, **options):
        return make_trainer(folder, client, tmp_path, own={"peft_config": config}, **options)

    dropping = {"target_modules": ["q_proj"], "lora_dropout": 0.1}
    for config, message in [
        (peft.LoraConfig(**dropping), r"lora_dropout is 0\.1"),
        (peft.LoraConfig(target_modules=["q_proj"], use_dora=True), "use_dora"),
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "only LoRA"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            make(config)
    trainer = make(peft.LoraConfig(**dropping), disable_dropout=True, max_steps=1)
    trainer.train()
    assert logged(trainer, EQUAL_BITS) == [1]


def on_a_rank(rank, job):
    sharded = {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}
    reference_first = BF16 | {
        "fsdp": True,
        "num_iterations": 1,
    }  # FSDP first sees nothing to train.
    for own, changes in [
        (lambda: {"peft_config": lora()}, BF16),
        (lambda: {"peft_config": lora(modules_to_save=["lm_head"])}, reference_first),
        (lambda: {"model": trained_before(job.folder)}, sharded),
    ]:
        options = RUN | changes
        unbroken = job.train(own=own(), **EACH_STEP, **options)
        first, *later = logged(unbroken, "kl")
        assert first == 0 < min(later)
        assert_only_the_adapter_learned(unbroken, weights_of(job.make(own=own(), **options)))
        assert_served(unbroken, "3")
        unbroken.save_model(str(job.out / "final"))
        torch.distributed.barrier()
        assert_adapter_loads(unbroken, job.folder, job.out / "final")
        assert_same_weights(job.train(1, own=own(), **options), unbroken)


def test_lora_under_ddp_and_fsdp2(folder, serve, tmp_path):
    addresses = [serve(folder, "--enable-rl").daemon.address for _ in range(2)]
    on_two_ranks(on_a_rank, tmp_path, Job(folder, tmp_path / "out", addresses))
