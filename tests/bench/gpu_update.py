"""Times a weight update by CUDA IPC, to one rank and to each layout of up to eight GPUs.

    PYTHONPATH=build/python .venv/bin/python -m tests.bench.gpu_update

The model is that of tests.bench.training, in bf16 on the first GPU. It prints a line of JSON for
each layout, and fails if two give different hashes.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

import lockstep
from tests.bench.gpu_training import timed
from tests.bench.layouts import Layout, layouts_of
from tests.bench.shape import write_cut
from tests.bench.training import make_model
from tests.harness.daemon import Daemon

FLAGS = [
    *("--device=cuda", "--load-format=dummy", "--dynamic-load-weight"),
    *("--autotune=false", "--num-kv-blocks=256"),
]


def time_update(daemon: Daemon, tensors: dict[str, Any]) -> tuple[str, float]:
    """The hash, and the seconds of the faster of two."""
    with lockstep.Client(daemon.address) as client:
        runs = [
            timed(client.update_weights, tensors, each, transport="cuda_ipc") for each in (1, 2)
        ]
    return runs[-1][0].hash, min(seconds for _, seconds in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--library-path", help="LD_LIBRARY_PATH, for the daemons alone")
    parser.set_defaults(experts="grouped_mm")
    args = parser.parse_args()
    env = {"LD_LIBRARY_PATH": args.library_path} if args.library_path else None
    with torch.device("cuda"):
        tensors = make_model(torch.bfloat16, args).state_dict()
    gigabytes = sum(tensor.nbytes for tensor in tensors.values()) / 1e9
    gpus, hashes = min(torch.cuda.device_count(), 8), set()
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_cut(Path(scratch), num_hidden_layers=args.layers)
        for layout in [Layout(), *(layouts_of(gpus) if gpus > 1 else [])]:
            with Daemon(folder, *FLAGS, *layout.flags, env=env) as daemon:
                weight_hash, seconds = time_update(daemon, tensors)
            hashes.add(weight_hash)
            figures = {"gigabytes": gigabytes, "seconds": seconds}
            print(json.dumps({f"update by CUDA IPC, {layout}": figures}), flush=True)
    if len(hashes) > 1:
        raise SystemExit(f"the layouts have different hashes: {sorted(hashes)}")


if __name__ == "__main__":
    main()
