"""Compares rendered chats with transformers' apply_chat_template, through chat_driver.cc."""

import datetime
import importlib.util
import json
import time
from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download

from tests.loaders import chats
from tests.loaders.chat_driver import bare_tokenizer, ours, theirs
from tests.loaders.test_tokenizer_oracle import GRANITE, SMOLLM2

TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
REQUESTS = chats.requests()
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.fixture(scope="module", autouse=True)
def midday():
    """Templates print the date, which must not change between two renderings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", f"NOON{datetime.datetime.now(datetime.UTC).hour - 12:+}")
        time.tzset()
        yield
    time.tzset()


@pytest.fixture(scope="module")
def tokenizer():
    return bare_tokenizer()


def with_template(request, template):
    return {**request, "template": template, "kwargs": SPECIAL_TOKENS | request.get("kwargs", {})}


def assert_as_in_transformers(tokenizer, requests):
    """Returns our replies to the requests that transformers renders. The others must fail."""
    rendered = []
    for (name, request), our in zip(requests.items(), ours(requests.values()), strict=True):
        their = theirs(tokenizer, request)
        assert our.get("text") == their.get("text"), (name, our.get("error"), their.get("error"))
        if "text" in our:
            rendered.append(our)
    return rendered


def test_trl_has_the_templates_of_each_family():
    for family in ("qwen", "glm", "deepseek", "llama", "gptoss"):
        assert list(TRL_TEMPLATES.glob(f"{family}*.jinja"))


@pytest.mark.parametrize("name", sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja")))
def test_a_template_of_trl_renders_as_in_transformers(tokenizer, name):
    template = (TRL_TEMPLATES / f"{name}.jinja").read_text()
    requests = {case: with_template(request, template) for case, request in REQUESTS.items()}
    assert len(assert_as_in_transformers(tokenizer, requests)) >= 5


@pytest.mark.downloads
@pytest.mark.parametrize("model", [GRANITE, SMOLLM2])
def test_a_pretrained_models_chats_have_transformers_tokens(model):
    folder = snapshot_download(model, allow_patterns=["*.json"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    requests = {case: {**request, "folder": folder} for case, request in REQUESTS.items()}
    rendered = assert_as_in_transformers(tokenizer, requests)
    assert len(rendered) > len(requests) / 2
    for reply in rendered:
        assert reply["ids"] == tokenizer.encode(reply["text"], add_special_tokens=False)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm5_3", "gptoss", "deepseekv4_1_flash"])
def test_a_long_agent_chat_is_within_the_limits(tokenizer, name):
    template = (TRL_TEMPLATES / f"{name}.jinja").read_text()
    request = with_template(chats.agent_chat(rounds=300, result_bytes=4000), template)
    [reply] = assert_as_in_transformers(tokenizer, {name: request})
    assert len(reply["text"]) > 1_000_000


def shown(name):
    """A template that shows which one it is, and its special tokens."""
    return name + " {{ [bos_token, eos_token, pad_token, unk_token, image_token, documents] }}\n"


def named(*names):
    return [{"name": name, "template": shown(name)} for name in names]


ADDITIONAL = "additional_chat_templates"
# Each has tokenizer_config.json's settings, other files, and how many of three chats render.
FOLDERS = {
    "none": ({}, {}, 1),
    "a string": ({"chat_template": shown("config"), "bos_token": "<s>", "pad_token": None}, {}, 3),
    "a list": ({"chat_template": named("default", "tool_use", "rag")}, {}, 3),
    "a list with no default": ({"chat_template": named("tool_use")}, {}, 2),
    "an object": ({"chat_template": {"default": shown("default")}}, {}, 3),
    "a file over the settings": (
        {"chat_template": named("default", "tool_use")},
        {"chat_template.jinja": "one\r\ntwo\r\n"},
        3,
    ),
    "several files": (
        {},
        {
            "chat_template.jinja": shown("file"),
            f"{ADDITIONAL}/tool_use.jinja": shown("tools"),
            f"{ADDITIONAL}/rag.jinja": shown("rag"),
            f"{ADDITIONAL}/default.txt": "no template",
        },
        3,
    ),
    "only an additional file": (
        {"chat_template": shown("config")},
        {f"{ADDITIONAL}/tool_use.jinja": shown("tools")},
        2,
    ),
    "a broken template for tools": (
        {},
        {"chat_template.jinja": shown("file"), f"{ADDITIONAL}/tool_use.jinja": "{% if %}"},
        2,
    ),
    "a processor's file": ({}, {"chat_template.json": json.dumps({"chat_template": "x"})}, 1),
    "tokens of every origin": (
        {
            "chat_template": shown("config"),
            "tokenizer_class": "Qwen2Tokenizer",
            "eos_token": "<old>",
            "extra_special_tokens": {"image_token": "<image>"},
        },
        {"special_tokens_map.json": json.dumps({"eos_token": {"content": "</s>"}})},
        3,
    ),
}


@pytest.mark.parametrize("case", FOLDERS)
def test_a_folders_template_is_the_one_that_transformers_takes(tokenizer, tmp_path, case):
    settings, files, renders = FOLDERS[case]
    tokenizer.save_pretrained(tmp_path)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | settings
    (tmp_path / ADDITIONAL).mkdir()
    for name, text in {**files, "tokenizer_config.json": json.dumps(settings)}.items():
        (tmp_path / name).write_bytes(text.encode())
    chat = {"folder": str(tmp_path), "messages": [chats.say("user", "Hi")]}
    requests = {"plain": chat, "tools": {**chat, "tools": []}, "name": {**chat, "template": "rag"}}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(assert_as_in_transformers(tokenizer, requests)) == renders
