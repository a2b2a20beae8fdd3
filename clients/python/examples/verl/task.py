"""The task: given a digit, write the next one, again and again. After 9 comes 0.

Running this writes a small random MoE model, its tokenizer and the datasets into the current
folder. verl takes the reward from it too.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

DIGITS = "0123456789"
ANSWER_LENGTH = 4

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}"
)


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> float:
    return solution_str[:ANSWER_LENGTH].count(ground_truth) / ANSWER_LENGTH


def write(folder: Path, more_tokens: Sequence[str] = ()) -> None:
    import pandas
    import torch
    import transformers

    vocabulary = [*DIGITS, "Ċ", "<|im_start|>", "<|im_end|>"]  # Byte-level BPE's Ċ is a newline.
    tokenizer: Any = transformers.Qwen2Tokenizer(
        vocab={token: i for i, token in enumerate(vocabulary)},
        merges=[],
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        unk_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>"],
        chat_template=_TEMPLATE,
    )
    tokenizer.add_tokens(list(more_tokens))
    config = transformers.AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=len(tokenizer),
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        norm_topk_prob=True,
        max_position_embeddings=256,
        eos_token_id=tokenizer.eos_token_id,
    )
    for name, repeats in ("train", 200), ("validation", 1):
        rows = [
            {
                "data_source": "next_digit",
                "prompt": [{"role": "user", "content": str(digit)}],
                "reward_model": {"ground_truth": str((digit + 1) % 10)},
            }
            for digit in list(range(10)) * repeats
        ]
        pandas.DataFrame(rows).to_parquet(folder / f"{name}.parquet")
    torch.manual_seed(0)
    model_class: Any = transformers.AutoModelForCausalLM
    model_class.from_config(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")


if __name__ == "__main__":
    write(Path())
