"""A tiny MoE that spells one sentence over and over, with slips. Most of its drafts are right."""

import json
from itertools import pairwise

import torch
import transformers

from tests.e2e import checkpoints

# No byte is in it twice. The euro sign takes three tokens.
SENTENCE = "quick brown-fx€jmps."
CONTEXT = 1 << 17
ALWAYS_DRAFT = "--speculative-config=" + json.dumps(
    {"method": "ngram", "num_speculative_tokens": 5, "adaptive": False}
)


def write(folder):
    tokenizer = transformers.TokenizersBackend(tokenizer_object=checkpoints.byte_tokenizer())
    tokenizer.chat_template = "{% for message in messages %}>{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)

    model = checkpoints.make_model(
        "qwen3_moe", tie_word_embeddings=False, max_position_embeddings=CONTEXT
    )
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    with torch.no_grad():
        # The last token then favours the next, and the others still move the log-probs' bits.
        embeddings *= 40 / embeddings.norm(dim=1, keepdim=True)
        model.model.norm.weight.fill_(1)
        for token, follower in pairwise(tokenizer.encode(SENTENCE + SENTENCE[0])):
            head[follower] += embeddings[token] * (9.5 / 40 / head.shape[1] ** 0.5)
    model.bfloat16().save_pretrained(folder)
    return folder
