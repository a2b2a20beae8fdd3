"""The steps that hold one daemon's bits to another's, or to its own."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.gpu import released
from tests.gpu.context import Context
from tests.gpu.daemon import UNTUNED, Daemon, serve, skipped_without_nccl
from tests.gpu.findings import Failure, Skip

KV_BLOCKS = "--num-kv-blocks=512"
CPU = "--device=cpu"
FP32 = "--dtype=float32"


def _fields(value: Any, path: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Each list of numbers, and each single value as a list of one."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _fields(each, f"{path}.{name}" if path else name)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, each in enumerate(value):
            yield from _fields(each, f"{path}[{index}]")
    else:
        yield path, value if isinstance(value, list) else [value]


def difference(expected: Any, actual: Any) -> str | None:
    """Between two results of Daemon.ask. Equal log-probs that are not finite count as one."""
    first, second = dict(_fields(expected)), dict(_fields(actual))
    if paths := [path for path in first | second if first.get(path) != second.get(path)]:
        pairs = itertools.zip_longest(first.get(paths[0], []), second.get(paths[0], []))
        wrong = (f"[{i}] is {b}, expected {a}" for i, (a, b) in enumerate(pairs) if a != b)
        return f"{paths[0]}{next(wrong, '')}; {len(paths)} of {len(first)} fields differ"
    logprobs = [(path, x) for path, xs in first.items() if path.endswith("logprobs") for x in xs]
    for path, value in logprobs:
        if not math.isfinite(float(value)):
            return f"{path} has {value} on both sides"
    return None if logprobs else "neither side gave a log-prob"


def _compare(context: Context, name: str, expected: Any, actual: Any) -> None:
    if found := difference(expected, actual):
        context.record.fail(f"{name}: {found}")
    else:
        print(f"{name}: equal in every bit")


def _tokens(count: int, vocabulary: int = 333) -> str:
    return "--token-ids=" + ",".join(str(1 + 7 * i % (vocabulary - 1)) for i in range(count))


def _generate(daemon: Daemon, prompt: str, samples: int, tokens: int) -> Any:
    sampling = f"--samples={samples}", f"--max-tokens={tokens}", "--seed=1", "--top-p=0.9"
    return daemon.ask("generate", prompt, *sampling, "--ignore-eos", "--routed-experts")


def _samples(context: Context, *flags: str, program: str = "") -> Any:
    """On a GPU they cross a span of 512 keys. The emulator is too slow for that here."""
    with serve(context, context.small_model(), KV_BLOCKS, *flags, program=program) as daemon:
        return _generate(daemon, _tokens(60 if context.emulated else 505), 3, 10)


def _layer_results(context: Context, daemon: Daemon, scored: int, groups: list[int]) -> Any:
    """A long score, and decode steps of several sizes on a prompt that fills a span."""
    if context.emulated:
        score, prompt, groups = _tokens(70), _tokens(20), [1, 3]
    else:
        score, prompt = _tokens(scored, 100_000), _tokens(600, 100_000)
    return {
        "score": daemon.ask("score", score, "--routed-experts"),
        **{f"group of {n}": _generate(daemon, prompt, n, 3) for n in groups},
    }


def _tuned_layer(context: Context, *flags: str) -> tuple[Any, str]:
    """One real layer's results, in steps of the sizes that the tuner tells apart, and its log."""
    model = context.qwen(num_hidden_layers=1)
    with serve(context, model, "--num-kv-blocks=2048", *flags) as daemon:
        return _layer_results(context, daemon, 15_400, [1, 8, 24, 64, 256]), daemon.log


def _verify(context: Context, *flags: str) -> None:
    with serve(context, context.small_model(), KV_BLOCKS, *flags) as daemon:
        print(daemon.ask("verify", "--max-tokens=8"))


def self_check(context: Context) -> None:
    context.record.fact(self_check=False)
    with serve(context, context.small_model(), KV_BLOCKS, UNTUNED) as daemon:
        device, arithmetic = re.findall(r"device: (.*); .*arithmetic (\w+)", daemon.log)[0]
        context.record.fact(self_check=True, device=device, arithmetic=arithmetic)
        context.record.note(f"{device}; arithmetic {arithmetic}")
        for line in re.findall(r"^.*(?:no known tensor core|rules out).*", daemon.log, re.M):
            context.record.note(line)


def generate_against_score(context: Context) -> None:
    """If the tuner alone is at fault, later steps do without it."""
    _verify(context, UNTUNED)
    context.record.fact(tuner_works=False)
    _verify(context)
    context.record.fact(tuner_works=True)


def batching(context: Context) -> None:
    odd = "--max-num-batched-tokens=37", "--block-size=5", "--max-num-seqs=2"
    _compare(context, "in small chunks and KV blocks", _samples(context), _samples(context, *odd))


def speculation(context: Context) -> None:
    """The last of three greedy samples drafts from the first two, and so is right."""
    ngram = '{"method": "ngram", "num_speculative_tokens": 4, "adaptive": false}'
    prompt = _tokens(20 if context.emulated else 505)

    def results(model: Path, *flags: str) -> tuple[Any, float]:
        with serve(context, model, KV_BLOCKS, UNTUNED, "--max-num-seqs=2", *flags) as daemon:
            greedy = "--samples=3", "--max-tokens=12", "--temperature=0", "--seed=1", "--ignore-eos"
            replies = {
                "greedy": daemon.ask("generate", prompt, *greedy),
                "sampled": _generate(daemon, prompt, 3, 12),
            }
            accepted = daemon.loads.metrics()["spec_decode_num_accepted_tokens_total"]
            return {name: reply["completions"] for name, reply in replies.items()}, accepted

    for model in context.small_model(), *map(context.hybrid, ["Qwen3.5-35B-A3B", "gpt-oss-20b"]):
        actual, accepted = results(model, f"--speculative-config={ngram}")
        expected, _ = results(model)
        _compare(context, model.name, expected, actual)
        if accepted == 0:
            context.record.fail(f"{model.name}: no draft was accepted")


def float32(context: Context) -> None:
    expected = _samples(context, FP32, CPU, program="lockstepd")
    _compare(context, "against the CPU", expected, _samples(context, FP32))


def _real_layer(context: Context, *flags: str, program: str = "") -> Any:
    model = context.qwen(num_hidden_layers=1)
    with serve(context, model, KV_BLOCKS, *flags, program=program) as daemon:
        return _layer_results(context, daemon, 1100, [1, 8])


def real_layer(context: Context) -> None:
    actual = _real_layer(context, FP32)
    expected = _real_layer(context, FP32, CPU, program="lockstepd")
    _compare(context, "against the CPU", expected, actual)


def replay(context: Context) -> None:
    arithmetic = context.facts.get("arithmetic", "hopper")
    if arithmetic not in ("hopper", "ampere"):
        raise Skip(f"a CPU cannot replay the arithmetic {arithmetic}")
    actual = _real_layer(context)
    expected = _real_layer(context, CPU, f"--arithmetic={arithmetic}", program="lockstepd")
    _compare(context, "against the CPU's replay", expected, actual)


def hybrid_layers(context: Context) -> None:
    def results(model: Path, *flags: str, program: str = "") -> Any:
        with serve(context, model, KV_BLOCKS, FP32, *flags, program=program) as daemon:
            return _layer_results(context, daemon, 600, [1, 8])

    for name in released.MODELS:
        model = context.hybrid(name)
        actual = results(model)
        _compare(
            context, f"{name} against the CPU", results(model, CPU, program="lockstepd"), actual
        )
        with serve(context, model, KV_BLOCKS) as daemon:
            print(daemon.ask("verify", "--max-tokens=8"))


def emulator(context: Context) -> None:
    context.require_gpu()
    context.require_hopper()
    if not context.program("lockstepd-emulated").exists():
        raise Skip("this bundle has no emulator.tar.gz")
    actual = _samples(context)
    expected = _samples(context, UNTUNED, program="lockstepd-emulated")
    _compare(context, "against the emulator", expected, actual)


def tuning(context: Context) -> None:
    expected, _ = _tuned_layer(context, UNTUNED)
    for flag in "--autotune=true", f"--max-num-batched-tokens={32 if context.emulated else 512}":
        _compare(context, f"with {flag}", expected, _tuned_layer(context, flag)[0])


def cublaslt(context: Context) -> None:
    actual, log = _tuned_layer(context, "--autotune=true", "--kernel-choices=*=cublaslt")
    if unused := re.search(r"cuBLASLt (is not used|runs 0 of).*", log):
        raise Skip(unused[0])
    if not (used := re.search(r"cuBLASLt runs \d+ of.*", log)):
        raise Failure("the daemon's log does not say whether it uses cuBLASLt")
    context.record.note(used[0])
    _compare(context, "with cuBLASLt", _tuned_layer(context, UNTUNED)[0], actual)


def nccl(context: Context) -> None:
    def results(*flags: str) -> Any:
        model = context.qwen(num_hidden_layers=2)
        with serve(context, model, "--num-kv-blocks=2048", UNTUNED, *flags) as daemon:
            print(daemon.ask("verify", "--max-tokens=8"))
            return _layer_results(context, daemon, 3000, [1, 8, 256])

    with skipped_without_nccl():
        actual = {str(layout): results(*layout.flags) for layout in context.layouts}
        actual["unpadded"] = results(*context.layouts[-1].flags, "--expert-padding-kb=0")
    context.record.note(f"layouts: {', '.join(actual)}")
    expected = results()
    for layout, each in actual.items():
        _compare(context, f"{layout} against one rank", expected, each)
