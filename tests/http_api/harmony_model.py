"""A tiny gpt-oss with the real chat template, which answers with one of a few scripts."""

from itertools import pairwise
from pathlib import Path

import torch
import transformers
import trl

from tests.e2e import checkpoints

MARKERS = [
    f"<|{name}|>" for name in ["start", "channel", "constrain", "message", "end", "return", "call"]
]

# Each piece is a token.
OPENING = ["<|start|>", "assistant", "<|channel|>"]
THOUGHT = ["<|channel|>", "analysis", "<|message|>", "Add them.", "<|end|>"]
PREAMBLE = [*OPENING, "commentary", "<|message|>", "On it.", "<|end|>"]
HEADER = [*OPENING, "commentary to=functions.add ", "<|constrain|>", "json", "<|message|>"]
CALL = [*THOUGHT, *PREAMBLE, *HEADER, '{"a": 2, ', '"b": 40}', "<|call|>"]
ANSWER = [*THOUGHT, *OPENING, "final", "<|message|>", "It is 42, <|", "end|> and all", "<|return|>"]


def write(folder):
    """Returns the tokenizer. As in the first release, <|call|> is no end of sequence."""
    pieces = list(dict.fromkeys(CALL + ANSWER))
    backend = checkpoints.byte_tokenizer()
    backend.add_special_tokens(MARKERS)
    backend.add_tokens([piece for piece in pieces if piece not in MARKERS])
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, eos_token="<|return|>")
    tokenizer.chat_template = (
        Path(trl.__file__).parent / "chat_templates/gptoss.jinja"
    ).read_text()
    tokenizer.save_pretrained(folder)

    model = checkpoints.make_model(
        "gpt_oss", tie_word_embeddings=False, max_position_embeddings=2048
    )
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    ids = tokenizer.get_vocab()
    with torch.no_grad():
        # A piece has a channel of its own, which raises each piece that follows it in a script.
        model.model.norm.weight.fill_(1)
        head.zero_()
        for channel, piece in enumerate(pieces):
            embeddings[ids[piece]] = 1e4 * torch.eye(head.shape[1])[channel]
        for piece, follower in [*pairwise(CALL), *pairwise(ANSWER)]:
            head[ids[follower], pieces.index(piece)] = 4
    model.bfloat16().save_pretrained(folder)
    return tokenizer


def reciting(tokenizer, script):
    """Sampling fields under which the next token is the script's first follower not yet used."""
    ids = dict.fromkeys(tokenizer.convert_tokens_to_ids(script))
    bias = {token: 10 - place / 10 for place, token in enumerate(ids)}
    return {"temperature": 0, "max_tokens": 40, "logit_bias": bias, "presence_penalty": 2}
