"""Compares the C++ tokenizer with Python `tokenizers`, through tokenizer_driver.cc."""

import json
import os
import random
import subprocess
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors

ROOT = Path(__file__).resolve().parents[2]
DRIVER = ROOT / os.environ.get("LOCKSTEP_BUILD_DIR", "build") / "tests/bin/tokenizer_driver"

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GLM_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# o200k_harmony, which gpt-oss uses
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK_PATTERNS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]

TEXTS = [
    "",
    "The sampler's log-probs aren't the trainer's; WE'LL see, I'M sure it'\u017f 3.14159.",
    "Größe, façade, naïve, Ångström; e\u0301 A\u030a \u212b \u1e0b\u0323 q\u0307\u0323 \ufb01",
    "Съешь ещё этих булок. Ξεσκεπάζω την ψυχή. Tiếng Việt có dấu.",
    "混合专家模型有128个专家。カタカナとひらがな、漢字。한국어 \u1112\u1161\u11ab \uac00\u11a7",
    "مَرْحَبًا بالعالم ١٢٣٤ שָׁלוֹם नमस्ते दुनिया १२३ \u0958 สวัสดีครับ",
    "👩\u200d👩\u200d👧 🇯🇵 👍🏽 ❤\ufe0f 1\ufe0f\u20e3 😀😀😀",
    "def f(x):\n\tif x >= 0x1F:\r\n        return {'a': [1_000, 2e-10]}  # ok\n\n\n",
    "#include <vector>\nint main() { return a->b[i++] && !c; }\n    \n",
    " a  b   c\u00a0d\u2003\u2003e\u3000f\u180e\u180eg\u200b\x85\x0b\x0c\x1c\u2028 \r \n\t ",
    "1 12 123 1234 1234567890 ½ ² Ⅷ x9y",
    "\x00\x01\x04\x06\x13\x14\x16\x1d\x7f a\x04\x04b \ufeff\ufffd \U00040000\U0010ffff",
]
FRAGMENTS = [
    *" \n\t\r'_.!<|>",
    "  ",
    "\r\n",
    "'s",
    "'LL",
    " the",
    "ing",
    "2024",
    "\u0301",
    "\u0323",
]
# Above these planes there are only tags, variation selectors and private use.
CODE_POINTS = [chr(c) for c in range(0x34000) if not 0xD800 <= c < 0xE000]
ASSIGNED = [c for c in CODE_POINTS if unicodedata.category(c) not in ("Cn", "Co")]


def run_driver(path, requests):
    """Returns the tokenizer's size, and the words of each answer."""
    lines = "".join(f"{command} {flag:d} {argument}\n" for command, flag, argument in requests)
    done = subprocess.run(
        [DRIVER, path], input=lines, capture_output=True, text=True, timeout=120, check=False
    )
    assert done.returncode == 0, done.stderr
    size, *answers = done.stdout.splitlines()
    return int(size), [answer.split() for answer in answers]


def our_ids(path, cases):
    requests = [("encode", special, "x" + text.encode().hex()) for text, special in cases]
    return [list(map(int, words)) for words in run_driver(path, requests)[1]]


def our_texts(path, command, cases):
    """Strict decoding here is what checks that every result is valid UTF-8."""
    requests = [(command, skip, " ".join(map(str, ids))) for ids, skip in cases]
    answers = run_driver(path, requests)[1]
    return [[bytes.fromhex(word[1:]).decode() for word in words] for words in answers]


def assert_same_ids(path, oracle, texts):
    cases = [(text, index % 2 == 0) for index, text in enumerate(texts)]
    for (text, special), ids in zip(cases, our_ids(path, cases), strict=True):
        same = ids == oracle.encode(text, add_special_tokens=special).ids
        assert same, f"add_special_tokens={special}: {text[:300]!a}"


def random_texts(oracle, count):
    rng = random.Random(1)
    added = [token.content for token in oracle.get_added_tokens_decoder().values()] or [""]
    sources = [
        lambda: rng.choice(FRAGMENTS),
        lambda: rng.choice(FRAGMENTS) * rng.randrange(5),
        lambda: rng.choice(ASSIGNED),
        lambda: rng.choice(added),
        lambda: rng.choice(added)[:-1],
        lambda: rng.choice(TEXTS)[rng.randrange(40) :][: rng.randrange(12)],
    ]
    return ["".join(rng.choice(sources)() for _ in range(rng.randrange(20))) for _ in range(count)]


def real_file(repository):
    return Path(hf_hub_download(repository, "tokenizer.json"))


def real_vocabulary(repository, merges=None, **options):
    """A real file, to be given another pipeline. Fewer merges leave tokens that only
    ignore_merges can reach."""
    spec = json.loads(real_file(repository).read_text(encoding="utf-8"))
    spec["model"].update(options, merges=spec["model"]["merges"][:merges])
    return Tokenizer.from_str(json.dumps(spec))


def byte_level(*steps, add_prefix_space=False, use_regex=False):
    last = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=use_regex)
    return pre_tokenizers.Sequence([*steps, last])


def isolated(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def qwen_style():
    tokenizer = real_vocabulary(GRANITE)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = byte_level(isolated(QWEN_PATTERN))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    return tokenizer


def glm_style():
    tokenizer = real_vocabulary(GPT2, merges=2000, ignore_merges=True)
    tokenizer.pre_tokenizer = byte_level(isolated(GLM_PATTERN))
    tokenizer.add_special_tokens(["[gMASK]", "<sop>", "<|user|>"])
    return tokenizer


def deepseek_style():
    tokenizer = real_vocabulary(GRANITE)
    tokenizer.normalizer = normalizers.Sequence([])
    tokenizer.pre_tokenizer = byte_level(*map(isolated, DEEPSEEK_PATTERNS))
    tokenizer.add_special_tokens(["<\uff5cbegin▁of▁sentence\uff5c>"])
    tokenizer.add_tokens([AddedToken("<\uff5cUser\uff5c>", normalized=True)])
    return tokenizer


def llama3_style():
    tokenizer = real_vocabulary(GRANITE, merges=5000, ignore_merges=True)
    tokenizer.pre_tokenizer = byte_level(isolated(GLM_PATTERN))
    names = ["<|begin_of_text|>", "<|eot_id|>"]
    tokenizer.add_special_tokens(names)
    template = processors.TemplateProcessing(
        single="<|begin_of_text|> $A <|eot_id|>",
        special_tokens=[(name, tokenizer.token_to_id(name)) for name in names],
    )
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def other_options():
    """What the families above leave out. SmolLM2's vocabulary lacks some bytes."""
    tokenizer = real_vocabulary(SMOLLM2, merges=5000, unk_token="<|endoftext|>", fuse_unk=True)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC()])
    tokenizer.pre_tokenizer = byte_level(
        pre_tokenizers.Split(".", "removed"),
        pre_tokenizers.Digits(individual_digits=False),
        add_prefix_space=True,
        use_regex=True,
    )
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("<both>", lstrip=True, rstrip=True, special=True),
            AddedToken("ing", single_word=True),
            AddedToken("<left><", single_word=True, normalized=False),
            AddedToken("cafe\u0301", normalized=True),
            AddedToken("A\u030a!", normalized=True, special=True),
            AddedToken("o\u0308", normalized=False),
            AddedToken("\t\t", normalized=False),
        ]
    )
    return tokenizer


@pytest.fixture(
    scope="module",
    params=[
        GRANITE,
        SMOLLM2,
        GPT2,
        qwen_style,
        glm_style,
        deepseek_style,
        llama3_style,
        other_options,
    ],
)
def tokenizer_file(request, tmp_path_factory):
    """A tokenizer.json, and `tokenizers` loaded from it."""
    if isinstance(request.param, str):
        path = real_file(request.param)
    else:
        path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
        request.param().save(str(path), pretty=False)
    return path, Tokenizer.from_file(str(path))


def test_encoding_gives_the_same_ids(tokenizer_file):
    path, oracle = tokenizer_file
    runs = [unit * 3000 + "x" for unit in (" ", "a", "\n ", "7", "=", "語", "\u0301\u0323")]
    runs.append("".join(filter(str.islower, "".join(TEXTS))))  # one word of many different merges
    twice = [text for text in TEXTS for _ in range(2)]
    assert_same_ids(path, oracle, twice + runs + random_texts(oracle, 1000))


def test_decoding_gives_the_same_text_whole_and_streamed(tokenizer_file):
    path, oracle = tokenizer_file
    rng = random.Random(2)
    size = max(oracle.get_vocab().values()) + 1
    # Single bytes make broken characters. Ids from `size` on have no text.
    byte_ids = [
        oracle.token_to_id(symbol) for symbol in sorted(pre_tokenizers.ByteLevel.alphabet())
    ]
    pools = [range(size), range(size - 12, size + 3), *[[i for i in byte_ids if i is not None]] * 6]
    samples = [oracle.encode(text).ids for text in TEXTS]
    samples += [[rng.choice(rng.choice(pools)) for _ in range(12)] for _ in range(200)]
    cases = [(ids, skip) for ids in samples for skip in (False, True)]

    for (ids, skip), chunks in zip(cases, our_texts(path, "stream", cases), strict=True):
        assert "".join(chunks) == oracle.decode(ids, skip_special_tokens=skip), ids
        for count in range(len(ids)):
            # Nothing waits but an unfinished character.
            sent = "".join(chunks[:count])
            assert oracle.decode(ids[:count], skip_special_tokens=skip) in (sent, sent + "\ufffd")

    cases += [(list(range(size + 1)), skip) for skip in (False, True)]
    for (ids, skip), [text] in zip(cases, our_texts(path, "decode", cases), strict=True):
        same = text == oracle.decode(ids, skip_special_tokens=skip)
        assert same, ids[:20]


def test_size_is_the_highest_id_plus_one(tokenizer_file):
    path, oracle = tokenizer_file
    assert run_driver(path, [])[0] == max(oracle.get_vocab().values()) + 1


def bytes_only(folder, *steps, normalizer=None):
    """A tokenizer whose ids spell out the normalised text, with a space before each piece."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    model = {"type": "BPE", "vocab": {c: i for i, c in enumerate(alphabet)}, "merges": []}
    decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = Tokenizer.from_str(json.dumps({"model": model, "decoder": decoder}))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = byte_level(*steps, add_prefix_space=True)
    path = folder / "tokenizer.json"
    tokenizer.save(str(path))
    return path, tokenizer


@pytest.mark.parametrize(
    "pattern",
    [
        QWEN_PATTERN,
        O200K_PATTERN,
        *DEEPSEEK_PATTERNS,
        r"\p{Han}+|\p{Lu}\p{Ll}*|\d\D",
        r"[\u0061-\x{66}\x41\v]++|[]x]",
        r"^.|.$",
        r"(?<=a)|n*",
        r"(\p{L}\P{L}){1,2}?",
        # Other libraries read these differently.
        r"\h+|\w+\b",
        r"[a-f[0-4]]|[\S&&[^a-z]]",
        r"a(?m:..)|e{1,2}+|l{2}?o|i{,2}n",
    ],
)
def test_patterns_cut_in_the_same_places(tmp_path, pattern):
    path, oracle = bytes_only(tmp_path, isolated(pattern))
    assert_same_ids(path, oracle, TEXTS + random_texts(oracle, 200))


CATEGORIES = "L M N P S Lu Ll Lt Lm Lo Mn Mc Nd No Pd Po Sm So Cf Han"


@pytest.mark.parametrize("members", [r"\s", *(rf"\p{{{name}}}" for name in CATEGORIES.split())])
def test_character_classes_have_the_same_members(tmp_path, members):
    keep_members = pre_tokenizers.Split(Regex(f"{members}+"), "removed", invert=True)
    path, oracle = bytes_only(tmp_path, keep_members)
    text = "".join(CODE_POINTS)
    [ids] = our_ids(path, [(text, False)])
    theirs = "".join(piece for piece, _ in keep_members.pre_tokenize_str(text))
    assert set(oracle.decode(ids)) == set(" " + theirs)


def test_digits_and_whole_words_know_the_newer_characters(tmp_path):
    newer = [c for c in CODE_POINTS if unicodedata.ucd_3_2_0.category(c) == "Cn"]
    path, oracle = bytes_only(tmp_path, pre_tokenizers.Digits())
    oracle.add_tokens([AddedToken("<w>", single_word=True)])
    oracle.save(str(path))
    texts = ["".join(f"a{c}<w> " for c in newer[at : at + 64]) for at in range(0, len(newer), 64)]
    assert_same_ids(path, oracle, texts)


def test_nfc_composes_and_orders_in_the_same_way(tmp_path):
    marks = [c for c in CODE_POINTS if unicodedata.combining(c)]
    composed = [c for c in CODE_POINTS if unicodedata.normalize("NFD", c) != c]
    parts = sorted({part for c in composed for part in unicodedata.normalize("NFD", c)})
    rng = random.Random(3)
    texts = [f"a\u0345{mark}\u0334\u0301" for mark in marks]
    texts += [c + unicodedata.normalize("NFD", c) for c in composed]
    pools = [marks, composed, parts, parts]
    texts += ["".join(rng.choice(rng.choice(pools)) for _ in range(6)) for _ in range(5000)]
    batches = [" ".join(texts[start : start + 20]) for start in range(0, len(texts), 20)]
    assert_same_ids(*bytes_only(tmp_path, normalizer=normalizers.NFC()), batches)
