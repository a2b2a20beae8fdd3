"""A folder gives the tokenizer that transformers' AutoTokenizer loads from it."""

import json
import shutil
import subprocess

import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, Qwen3_5Tokenizer

from tests.e2e import checkpoints
from tests.families import FAMILIES
from tests.harness.daemon import Daemon
from tests.loaders.test_tokenizer_oracle import DRIVER, GRANITE, SMOLLM2, TEXTS, our_ids, our_texts

END, TURN, THINK, NEW = "<|endoftext|>", "<|im_end|>", "<think>", "<|new|>"
SIZE = 600  # of the vocabulary, which END, TURN and THINK follow
MARKED = [
    f"a {token} b{token}{token}c  {token}\n" for token in (END, TURN, THINK, NEW, "<x>", "ing")
]


def token(content, **options):
    flags = dict.fromkeys(["special", "normalized", "lstrip", "rstrip", "single_word"], False)
    return {"content": content} | flags | options


DECODER = {
    SIZE: token(END, special=True),
    SIZE + 1: token(TURN, special=True, rstrip=True),
    SIZE + 2: token(THINK),
}


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    """Writes a folder. Its tokenizer.json cuts text unlike any of transformers' classes."""
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=SIZE, initial_alphabet=alphabet, show_progress=False)
    made.train_from_iterator(TEXTS, trainer)
    made.add_special_tokens([END, AddedToken(TURN, lstrip=True)])
    made.add_tokens([THINK])
    made.post_processor = processors.TemplateProcessing(f"{END} $A", special_tokens=[(END, SIZE)])

    def folder(model_type, form="tokenizer.json", **files):
        path = tmp_path_factory.mktemp("tokenizer")
        if form == "tokenizer.json":
            made.save(str(path / form))
        elif form == "vocab.json":
            made.model.save(str(path))
        else:
            (path / form).write_text("")
        files["config"] = {"model_type": model_type} | files.get("config", {})
        for name, value in files.items():
            (path / f"{name}.json").write_text(json.dumps(value, sort_keys=True))
        return path

    return folder


QWEN3_5 = ["qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"]


def describe(folder):
    return subprocess.run([DRIVER, folder], input="eos\n", capture_output=True, text=True)


def assert_is_transformers(folder, loader=AutoTokenizer):
    oracle = loader.from_pretrained(folder, trust_remote_code=False)
    assert describe(folder).stdout.split() == [str(len(oracle)), str(oracle.eos_token_id)]
    cases = [(text, special) for text in TEXTS + MARKED for special in (False, True)]
    expected = [oracle.encode(text, add_special_tokens=special) for text, special in cases]
    assert our_ids(folder, cases) == expected
    cases = [(range(len(oracle))[-2000:], skip) for skip in (False, True)]
    expected = [[oracle.decode(list(ids), skip_special_tokens=skip)] for ids, skip in cases]
    assert our_texts(folder, "decode", cases) == expected


@pytest.mark.parametrize("model_type", sorted({*FAMILIES} - {*QWEN3_5}))
def test_the_class_is_chosen_as_in_transformers(write, model_type):
    assert_is_transformers(write(model_type))
    assert_is_transformers(write(model_type, config={"tokenizer_class": "GPT2Tokenizer"}))
    for name in [
        "Qwen2TokenizerFast",
        "Qwen3_5Tokenizer",
        "GPT2Tokenizer",
        "PreTrainedTokenizerFast",
    ]:
        assert_is_transformers(write(model_type, tokenizer_config={"tokenizer_class": name}))
    remote = {"tokenizer_class": "GPT2Tokenizer", "auto_map": {"AutoTokenizer": ["a.B", None]}}
    assert_is_transformers(write(model_type, tokenizer_config=remote))


SETTINGS = {
    "an end of turn": {"tokenizer_config": {"eos_token": TURN}},
    "no end": {"tokenizer_config": {"eos_token": None}},
    "an end that is not special": {"tokenizer_config": {"eos_token": THINK}},
    "an end in the vocabulary": {"tokenizer_config": {"eos_token": "a"}},
    "an end as an object": {
        "tokenizer_config": {"eos_token": token(NEW, lstrip=True) | {"__type": "AddedToken"}}
    },
    "other options": {"tokenizer_config": {"added_tokens_decoder": DECODER, "eos_token": TURN}},
    "special no longer": {
        "tokenizer_config": {"added_tokens_decoder": DECODER | {SIZE + 1: token(TURN)}}
    },
    "a token only in the settings": {
        "tokenizer_config": {"added_tokens_decoder": DECODER | {SIZE + 3: {"content": NEW}}}
    },
    "fewer tokens in the settings": {
        "tokenizer_config": {"added_tokens_decoder": {SIZE: DECODER[SIZE]}}
    },
    "tokens with no id": {
        "tokenizer_config": {
            "pad_token": "<x>",
            "image_token": NEW,
            "additional_special_tokens": ["ing", THINK],
        }
    },
    "extra tokens with roles": {
        "tokenizer_config": {
            "extra_special_tokens": {"think": THINK, "video": NEW},
            "additional_special_tokens": ["<x>"],
        }
    },
    "the map wins": {
        "tokenizer_config": {"eos_token": END, "extra_special_tokens": ["ing"]},
        "special_tokens_map": {"eos_token": {"content": TURN}, "extra_special_tokens": [NEW]},
    },
    "the map's older list": {"special_tokens_map": {"additional_special_tokens": [NEW]}},
    "the map is not read": {
        "tokenizer_config": {"eos_token": END, "added_tokens_decoder": DECODER},
        "special_tokens_map": {"eos_token": TURN, "pad_token": NEW},
        "added_tokens": {"<x>": SIZE + 3},
    },
    "added_tokens.json": {
        "added_tokens": {
            END: SIZE,
            TURN: SIZE + 1,
            THINK: SIZE + 2,
            NEW: SIZE + 3,
            "<x>": SIZE + 4,
        },
        "special_tokens_map": {"eos_token": NEW},
    },
    "both ends": {
        "tokenizer_config": {"bos_token": TURN, "add_bos_token": True, "add_eos_token": True}
    },
    "neither end": {"tokenizer_config": {"bos_token": END, "add_bos_token": False}},
    "a space first": {"tokenizer_config": {"add_prefix_space": True}},
    "special tokens as text": {"tokenizer_config": {"split_special_tokens": True}},
    "clean-up": {"tokenizer_config": {"clean_up_tokenization_spaces": True}},
}


@pytest.mark.parametrize("case", SETTINGS)
def test_the_settings_act_as_in_transformers(write, case):
    assert_is_transformers(write("llama", **SETTINGS[case]))
    named = {"tokenizer_class": "Qwen3_5Tokenizer"}
    assert_is_transformers(write("llama", config=named, **SETTINGS[case]))
    for name in ["Qwen2Tokenizer", "GPT2Tokenizer"]:
        for form in ["tokenizer.json", "vocab.json"]:
            assert_is_transformers(
                write("llama", form, config={"tokenizer_class": name}, **SETTINGS[case])
            )


@pytest.mark.parametrize("model_type", QWEN3_5)
def test_qwen3_5_keeps_its_combining_marks_though_its_folder_names_qwen2s_class(write, model_type):
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": DECODER}
    settings |= {"eos_token": TURN, "unk_token": None, "extra_special_tokens": {"image_token": NEW}}
    released = write(model_type, tokenizer_config=settings)
    assert_is_transformers(released, Qwen3_5Tokenizer)
    cases = [(text, False) for text in TEXTS]
    assert our_ids(released, cases) != our_ids(write("qwen3", tokenizer_config=settings), cases)


@pytest.mark.downloads
@pytest.mark.parametrize("repository", [GRANITE, SMOLLM2])
def test_published_folders(repository):
    assert_is_transformers(snapshot_download(repository, allow_patterns=["*.json"]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"added_tokens_decoder": {SIZE + 9: token(NEW)}}, f"would give it {SIZE + 3}"),
        ({"added_tokens_decoder": {"x": token(NEW)}}, 'added_tokens_decoder has the key "x"'),
        ({"eos_token": 7}, "eos_token is 7, expected a string or an object"),
        ({"add_bos_token": "yes"}, 'tokenizer_config.json: add_bos_token is "yes"'),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(write, settings, message):
    assert message in describe(write("llama", tokenizer_config=settings)).stderr


def test_a_class_that_is_not_implemented_gives_no_text_and_names_the_way_out(write):
    folder = write("llama", tokenizer_config={"tokenizer_class": "LlamaTokenizerFast"})
    said = describe(folder).stderr
    assert 'tokenizer_class "LlamaTokenizer" is not implemented, so there is no text' in said
    assert '"TokenizersBackend"' in said


def served(checkpoint, tokenizer, target):
    folder = checkpoints.edit_config(checkpoint("llama"), target, vocab_size=SIZE + 3)
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True, ignore=lambda *_: ["config.json"])
    return Daemon(folder, "--load-format=dummy")


def test_a_sample_ends_at_the_tokenizers_end_of_sequence(write, checkpoint, tmp_path):
    generation = {"eos_token_id": SIZE, "temperature": 0.6, "top_k": 20}
    folder = write("llama", tokenizer_config={"eos_token": TURN}, generation_config=generation)
    with served(checkpoint, folder, tmp_path / "model") as daemon:
        assert daemon.call("GetServerInfo").eos_token_ids[-2:] == [SIZE, SIZE + 1]
        samples = daemon.call(
            "Generate", prompt="a", sampling={"n": 32, "seed": 0, "max_tokens": 200}
        ).completions
        assert daemon.log.count("sampling defaults (temperature, top_k) are not used") == 1
    ended = [sample for sample in samples if SIZE + 1 in sample.token_ids]
    assert {(sample.token_ids[-1], sample.finish_reason) for sample in ended} == {
        (SIZE + 1, "stop")
    }


@pytest.mark.parametrize(
    ("form", "way_out"),
    [
        ("tiktoken.model", "convert_tiktoken_to_fast"),
        ("tokenizer.model", "save_pretrained"),
        ("vocab.json", "GPT2Tokenizer.from_pretrained"),
    ],
)
def test_a_form_that_cannot_be_read_is_explained_and_keeps_its_end_of_sequence(
    write, checkpoint, tmp_path, form, way_out
):
    settings = {"added_tokens_decoder": DECODER, "eos_token": TURN}
    folder = write("llama", form, tokenizer_config=settings)
    with served(checkpoint, folder, tmp_path / "model") as daemon:
        info = daemon.call("GetServerInfo")
        [warning] = (line for line in daemon.log.splitlines() if f"has {form}" in line)
        assert "sampling defaults" not in daemon.log
    assert way_out in warning
    assert not info.has_tokenizer
    assert SIZE + 1 in info.eos_token_ids
