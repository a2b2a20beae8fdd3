"""Measures what more tokens add to the peak memory of a whole step of lockstep.trl.

    PYTHONPATH=build/python .venv/bin/python -m tests.python.trl_memory

The model has Qwen3's vocabulary and little else. A step samples two completions from a daemon under
top-k, and trains on them with an entropy bonus.
"""

import argparse
import gc
import tempfile
from pathlib import Path

import transformers

from lockstep import Client
from tests.bench import memory
from tests.harness.daemon import Daemon
from tests.python.trl_runs import EQUAL_BITS, logged, make_trainer, write_model

VOCABULARY = 151_936


def peak_of_a_step(folder: Path, client: Client, tokens: int) -> int:
    sizes = {"per_device_train_batch_size": 2, "max_completion_length": tokens // 2}
    options = {"max_steps": 1, "top_k": 512, "entropy_coef": 0.01}
    gc.collect()  # An earlier trainer is a cycle.
    trainer = make_trainer(folder, client, folder / "out", **sizes, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.eos_token_ids = []
    memory.peak()
    trainer.train()
    peak = memory.peak()
    assert logged(trainer, "completions/min_length") == [tokens // 2]
    assert logged(trainer, EQUAL_BITS) == [1]
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs=2, default=[2048, 8192], help="in a step")
    few, many = parser.parse_args().tokens
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": many}
        folder = write_model(Path(scratch), **sizes)
        with Daemon(folder, "--enable-rl") as daemon, Client(daemon.address) as client:
            low, high = (peak_of_a_step(folder, client, tokens) for tokens in (few, many))
    print(f"{few} tokens: {low / 1e6:.0f} MB; {many} tokens: {high / 1e6:.0f} MB")
    print(f"{(high - low) / (many - few) / VOCABULARY:.3f} bytes for each added logit")


if __name__ == "__main__":
    main()
