"""Small runs of TRL's trainer."""

import datasets
import transformers
import trl

from lockstep.trl import GRPOTrainer
from tests.e2e import checkpoints

CONFIG = {
    "max_steps": 4,
    "learning_rate": 1e-2,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "num_generations": 2,
    "max_completion_length": 6,
    "temperature": 0.7,
    "logging_steps": 1,
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "use_cpu": True,
    "report_to": [],
    "disable_tqdm": True,
}


def write_model(folder, family="qwen3_moe"):
    """A checkpoint with a tokenizer."""
    tokenizer = checkpoints.byte_tokenizer()
    tokenizer.add_special_tokens(["<end>"])
    checkpoints.write(folder, family, eos_token_id=256)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>"
    ).save_pretrained(folder)
    return folder


def mean_id(completion_ids, **_):
    return [sum(ids) / len(ids) / 256 for ids in completion_ids]


def make_trainer(folder, client, out, reward=mean_id, prompts=8, own=None, **config):
    """`own` has further arguments of the trainer."""
    data = datasets.Dataset.from_dict({"prompt": ["Hi" + "!" * i for i in range(prompts)]})
    arguments = {"train_dataset": data, "eval_dataset": data.select(range(2))} | (own or {})
    args = trl.GRPOConfig(out, **CONFIG | config)
    return GRPOTrainer(str(folder), reward, args, client=client, **arguments)


def logged(trainer, key):
    """At each training step, or None."""
    return [entry.get(key) for entry in trainer.state.log_history if "loss" in entry]


def after_step(trainer, step, action):
    class Callback(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == step:
                action()

    trainer.add_callback(Callback())


def disturb(trainer, when):
    """Changes the trainer's logits whenever `when()` holds."""
    trainer.model.lm_head.register_forward_hook(lambda _, __, out: out * 1.01 if when() else out)
