"""Each option of TRL's trainer is honoured or refused."""

import dataclasses
import inspect
import os
import re

import accelerate
import pytest
import transformers
import trl

from lockstep.trl import GRPOTrainer, _options
from tests.python.trl_runs import CONFIG, EQUAL_BITS, logged, make_trainer, mean_id, write_model

# lockstep.trl reads these, or sees to what TRL's overridden methods did with them.
OUR_FIELDS = """
    temperature top_p top_k min_p repetition_penalty max_completion_length generation_kwargs
    vllm_importance_sampling_correction
"""
# These act in code of TRL's that runs unchanged.
TRLS_FIELDS = """
    model_init_kwargs trust_remote_code router_aux_loss_coef disable_dropout num_generations
    num_generations_eval shuffle_dataset pad_to_multiple_of generation_batch_size
    steps_per_generation chat_template_kwargs beta num_iterations epsilon delta epsilon_high
    sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg
    vespo_lambda_neg importance_sampling_level reward_weights multi_objective_aggregation
    scale_rewards loss_type mask_truncated_completions sync_ref_model ref_model_mixup_alpha
    ref_model_sync_steps top_entropy_quantile entropy_coef use_adaptive_entropy entropy_coef_min
    entropy_coef_max entropy_coef_delta entropy_target max_tool_calling_iterations
    off_policy_mask_threshold use_bias_correction_kl log_completions log_multimodal
    num_completions_to_print log_unique_prompts log_completions_hub_repo
"""
TRLS_ARGUMENTS = """
    model reward_funcs args train_dataset eval_dataset processing_class reward_processing_classes
    callbacks optimizers peft_config tools environment_factory
"""


def fields_of(config):
    return {field.name for field in dataclasses.fields(config)}


def test_every_field_and_argument_of_trls_has_been_classified():
    """After an upgrade of TRL, read what it does with a new one before you list it."""
    refused, inherited = set(_options.REFUSED_FIELDS), fields_of(transformers.TrainingArguments)
    assert refused <= fields_of(trl.GRPOConfig)
    assert fields_of(trl.GRPOConfig) - inherited - refused == {*(OUR_FIELDS + TRLS_FIELDS).split()}
    arguments = inspect.signature(trl.GRPOTrainer).parameters.keys()
    assert arguments - _options.REFUSED_ARGUMENTS.keys() == {*TRLS_ARGUMENTS.split()}


def refusal(tmp_path, config=None, changed=None, **arguments):
    """With no model and no client, so it must come before either is used."""
    args = trl.GRPOConfig(tmp_path, **CONFIG | (config or {}))
    vars(args).update(changed or {})
    with pytest.raises(ValueError, match="GRPOTrainer cannot run with") as caught:
        GRPOTrainer(str(tmp_path / "absent"), mean_id, args, client=None, **arguments)
    return str(caught.value)


def test_a_refused_option_is_named_with_its_value_before_a_model_is_loaded(tmp_path):
    for name in _options.REFUSED_FIELDS:
        assert f"\n- {name} is 'other': " in refusal(tmp_path, changed={name: "other"})
    for name in _options.REFUSED_ARGUMENTS:
        assert f"\n- {name} is given: " in refusal(tmp_path, **{name: print})
    assert "FSDP2 in place of" in refusal(tmp_path, changed={"deepspeed_plugin": object()})
    assert "divides by it" in refusal(
        tmp_path, {"loss_type": "dr_grpo", "max_completion_length": None}
    )
    several = {"generation_kwargs": {"temperature": 2, "stop": "."}, "vllm_max_model_length": 9}
    assert re.findall(r"\n- (.*?):", refusal(tmp_path, several)) == [
        "vllm_max_model_length is 9",
        "generation_kwargs has 'temperature'",
    ]


@pytest.mark.parametrize(
    ("fsdp_config", "variables", "message"),
    [
        ({"version": 1}, {}, "not torch's FSDP2"),
        ({"xla": True}, {}, "not torch's FSDP2"),
        (None, {"ACCELERATE_USE_FSDP": "true"}, "not torch's FSDP2"),
        ({"auto_wrap_policy": "SIZE_BASED_WRAP"}, {}, "SIZE_BASED_WRAP"),
        ({"transformer_layer_cls_to_wrap": "Qwen3MoeMLP"}, {}, "Qwen3MoeMLP"),
        ({}, {"FSDP_IGNORED_MODULES": "lm_head"}, "ignored_modules is 'lm_head'"),
        (
            {"activation_checkpointing": True},
            {"FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": "true"},
            "activation_checkpointing_offload",
        ),
    ],
)
def test_what_fsdp_would_do_otherwise_is_refused(
    tmp_path, monkeypatch, fsdp_config, variables, message
):
    monkeypatch.setattr("os.environ", os.environ | variables)  # Its readers also write to it.
    config = {} if fsdp_config is None else {"fsdp": True, "fsdp_config": fsdp_config}
    assert message in refusal(tmp_path, config)


def test_tensor_parallelism_is_refused(tmp_path):
    changed = {"parallelism_config": accelerate.ParallelismConfig(tp_size=2)}
    assert "only data parallelism" in refusal(tmp_path, changed=changed)


def test_what_only_the_daemon_or_the_machine_rules_out_is_refused(
    client, serve, tmp_path, monkeypatch
):
    with pytest.raises(ValueError, match="stop strings need a tokenizer"):
        make_trainer(tmp_path / "absent", client, tmp_path, generation_kwargs={"stop": "."})

    folder = write_model(tmp_path / "model")
    client = serve(folder, "--enable-rl")
    with pytest.raises(ValueError, match="holds an image"):
        make_trainer(folder, client, tmp_path)._generate_single_turn([[1]], [[object()]], {}, 1)
    monkeypatch.setattr("os.environ", dict(os.environ))
    with pytest.raises(ValueError, match="accelerate would run without it"):
        make_trainer(folder, client, tmp_path, fsdp=True)


def test_a_cpu_trains_with_a_gpus_arithmetic(serve, tmp_path):
    folder = write_model(tmp_path / "model")
    client = serve(folder, "--enable-rl", "--arithmetic=hopper")
    trainer = make_trainer(folder, client, tmp_path, own={"arithmetic": "hopper"}, max_steps=1)
    trainer.train()
    assert logged(trainer, EQUAL_BITS) == [1]
