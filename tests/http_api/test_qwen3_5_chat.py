"""Qwen3.5's real template and its tokenizer classes, over /v1/chat/completions."""

import json
from pathlib import Path

import pytest
import transformers
import trl
from tokenizers import models

from tests.e2e import checkpoints
from tests.http_api.wire import Server

CHAT = "/v1/chat/completions"
PARTS = [{"type": "text", "text": "What is "}, {"type": "text", "text": "नमस्ते?"}]


@pytest.mark.parametrize("named", [{}, {"tokenizer_class": "Qwen2Tokenizer"}])
def test_a_text_folder_chats_with_transformers_ids_and_refuses_an_image(tmp_path, named):
    folder = checkpoints.write(tmp_path, "qwen3_5_moe", max_position_embeddings=1024)
    backend = checkpoints.byte_tokenizer()
    # Qwen3.5's pattern allows the merge with a combining mark, and not the one with a space.
    merges = [("t", "Ġ"), ("¸", "à")]
    vocabulary = backend.get_vocab() | {"".join(pair): 256 + i for i, pair in enumerate(merges)}
    backend.model = models.BPE(vocabulary, merges)
    backend.pre_tokenizer.use_regex = False
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    backend.save(str(folder / "tokenizer.json"))
    template = (Path(trl.__file__).parent / "chat_templates/qwen3_5_think.jinja").read_text()
    (folder / "tokenizer_config.json").write_text(json.dumps(named | {"chat_template": template}))
    tokenizer = transformers.Qwen3_5Tokenizer.from_pretrained(folder)

    messages = [{"role": "user", "content": PARTS}]
    body = {"messages": messages, "max_tokens": 2, "return_token_ids": True}
    body["logit_bias"] = {vocabulary["a"]: 100}
    with Server(folder) as server:
        for thinking, parts in [(True, ("aa", "")), (False, (None, "aa"))]:
            kwargs = {"enable_thinking": thinking}
            reply = server.post(CHAT, body | {"chat_template_kwargs": kwargs})
            assert reply["prompt_token_ids"] == tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False, **kwargs
            )
            message = reply["choices"][0]["message"]
            assert (message["reasoning"], message["content"]) == parts
        messages[0]["content"] = [*PARTS, {"type": "image_url", "image_url": {"url": "data:,"}}]
        status, text = server.refusal(CHAT, body)
    assert status == 400
    assert 'content[2].type is "image_url"; only text' in json.loads(text)["error"]["message"]
