"""Small runs of TRL's trainer."""

import json
from pathlib import Path

import datasets
import torch
import transformers
import trl

from lockstep import _tensors
from lockstep.trl import GRPOTrainer
from tests.e2e import checkpoints

EQUAL_BITS = "lockstep/equal_bits"
EACH_STEP = {"save_strategy": "steps", "save_steps": 1}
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


def write_model(folder, family="qwen3_moe", write=checkpoints.write, **config):
    """A checkpoint with a tokenizer."""
    tokenizer = checkpoints.byte_tokenizer()
    tokenizer.add_special_tokens(["<end>"])
    write(folder, family, eos_token_id=256, **config)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>"
    ).save_pretrained(folder)
    return folder


def echo(count: int) -> str:
    """Says x.

    Args:
        count: How often.
    """
    return "x" * count


def with_tools(folder, tool=echo):
    """The trainer's arguments for real calls: a tenth of the model's ids spell out a whole one."""
    template = Path(trl.__file__).with_name("chat_templates") / "qwen3.jinja"
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, chat_template=template.read_text()
    )
    calls = [json.dumps({"name": "echo", "arguments": {"count": i}}) for i in range(30)]
    tokenizer.add_tokens([f"<tool_call>\n{call}\n</tool_call>" for call in calls])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<tool_response>", "</tool_response>"])
    chats = [[{"role": "user", "content": "Hi" + "!" * i}] for i in range(8)]
    data = datasets.Dataset.from_dict({"prompt": chats})
    return {"tools": [tool], "processing_class": tokenizer, "train_dataset": data}


SHORT_TURNS = {"generation_kwargs": {"stop_token_ids": list(range(20))}, "temperature": 2.0}


def mean_id(completion_ids, **_):
    return [sum(ids) / len(ids) / 256 for ids in completion_ids]


def make_trainer(folder, client, out, reward=mean_id, prompts=8, own=None, **config):
    """`own` has further arguments of the trainer."""
    data = datasets.Dataset.from_dict({"prompt": ["Hi" + "!" * i for i in range(prompts)]})
    arguments = {"train_dataset": data, "eval_dataset": data.select(range(2))} | (own or {})
    args = trl.GRPOConfig(out, **CONFIG | config)
    model = arguments.pop("model", str(folder))
    return GRPOTrainer(model, reward, args, client=client, **arguments)


def weights_of(trainer):
    return {name: _tensors.whole(each) for name, each in trainer.model.state_dict().items()}


def assert_same_weights(first, second):
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)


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
    """Changes the first layer's values whenever `when()` holds."""
    values = trainer.model.model.layers[0].self_attn.v_proj
    values.register_forward_hook(lambda _, __, out: out * 2 if when() else out)
