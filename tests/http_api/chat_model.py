"""A tiny MoE with Qwen3's chat template, which answers with one of two scripts."""

from itertools import pairwise
from pathlib import Path

import torch
import transformers
import trl

from tests.e2e import checkpoints
from tests.e2e.checkpoints import VOCAB

# Each piece is a token. They cut the tags, and the euro sign takes three.
CALL = [
    "<think>",
    "\nAdd them.\n</th",
    "ink>\n\nOn it.\n<tool",
    '_call>\n{"name": "add", "argu',
    'ments": {"a": 2, "b": 40}}\n</tool_call>\n<tool_call>\n{"name": "now"}\n</tool_',
    "call>\n\n",
]
ANSWER = ["It is 42 ", "€"]
END = "<|im_end|>"
CONTEXT = 2048


def write(folder):
    """Returns the tokenizer. A bias on a script's first token chooses that script."""
    backend = checkpoints.byte_tokenizer()
    backend.add_special_tokens(["<|im_start|>", END, CALL[0]])
    backend.add_tokens([*CALL[1:], ANSWER[0]])
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, eos_token=END)
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    tokenizer.save_pretrained(folder)
    assert len(tokenizer) <= VOCAB

    model = checkpoints.make_model(
        "qwen3_moe", tie_word_embeddings=False, max_position_embeddings=CONTEXT
    )
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    with torch.no_grad():
        # The last token then decides the next, and the others still move the log-probs' bits.
        embeddings *= 40 / embeddings.norm(dim=1, keepdim=True)
        model.model.norm.weight.fill_(1)
        for script in (CALL, ANSWER):
            for token, follower in pairwise(script_ids(tokenizer, script)):
                head[follower] += embeddings[token] * (16 / 40 / head.shape[1] ** 0.5)
    model.bfloat16().save_pretrained(folder)
    return tokenizer


def script_ids(tokenizer, script):
    return [token for piece in [*script, END] for token in tokenizer.encode(piece)]
