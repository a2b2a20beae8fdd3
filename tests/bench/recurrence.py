"""Measures what Gated DeltaNet costs in the shape of Qwen3.5-35B-A3B, with random weights.

    .venv/bin/python -m tests.bench.recurrence [--threads N]

It gives the recurrence's share of prefill, and then one linear layer's time and memory at a short
and at a long context.
"""

import statistics
import tempfile
from pathlib import Path

from tests.bench.common import kernel_seconds, make_parser, serve, spread
from tests.bench.contexts import compare_contexts
from tests.bench.shape import QWEN3_5, Shape, write_cut

PROMPT = 512
CONTEXTS = 1024, 32768
ROUNDS = 6


def share_of_prefill(scratch: Path, threads: int) -> None:
    """The daemon does not time a CPU's ops, so kernel_bench runs them between the prompts."""
    folder = write_cut(scratch, QWEN3_5)
    layers = Shape(folder).linear_layers
    prefills, shares = [], []
    with serve(folder, threads, "--load-format=dummy") as loads:
        for _ in range(ROUNDS):
            prefills.append(PROMPT / loads.prefill(PROMPT))
            convolution, rule = kernel_seconds(f"^(CausalConv|DeltaRule)/1/{PROMPT}/", threads)
            shares.append(100 * layers * (convolution + rule) / prefills[-1])
    print(f"a {PROMPT}-token prefill takes {statistics.median(prefills):.2f} s")
    print(f"CausalConv and DeltaRule, in percent of it: {spread(shares, 1)}")


def one_layer(scratch: Path, threads: int) -> None:
    widths = dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 64)
    thin = {"num_hidden_layers": 1, "vocab_size": 256, "num_experts": 8, **widths}
    print("medians at {} and at {} tokens".format(*CONTEXTS))
    compare_contexts("linear", write_cut(scratch, QWEN3_5, **thin), CONTEXTS, threads)


def main() -> None:
    args = make_parser(__doc__, model=False, threads=True).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        share_of_prefill(Path(scratch), args.threads)
        one_layer(Path(scratch), args.threads)


if __name__ == "__main__":
    main()
