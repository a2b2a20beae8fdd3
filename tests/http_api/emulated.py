"""Daemons on the emulated GPU, and two versions of a model to send them."""

import functools

import torch

from lockstep.torch import weight_hash
from tests.e2e import checkpoints
from tests.http_api.wire import Server
from tests.python.updates import retrained, tensors_of

BRIEF = {"prompt": [3, 1, 4], "max_tokens": 2, "ignore_eos": True, "seed": 1}


def emulated(folder, *flags, **options):
    flags = ["--device=cuda", "--enable-rl", "--num-kv-blocks=16", "--autotune=false", *flags]
    return Server(folder, *flags, program="lockstepd-emulated", **options)


def served(engine):
    """The version and the hash. Both are empty while the weights are not whole."""
    info = engine.call("GetServerInfo")
    return info.weight_version, info.weight_hash


class Version:
    """A checkpoint, and its hash as the trainer's side computes it."""

    def __init__(self, folder):
        self.folder, self.tensors = folder, tensors_of(folder)

    @functools.cached_property
    def hash(self):
        model = checkpoints.load_in_transformers(self.folder, torch.float32)
        return weight_hash(model)

    def buckets(self, count):
        pairs = list(self.tensors.items())
        return [dict(pairs[first::count]) for first in range(count)]


def two_versions(folder):
    """The model declares a multi-token prediction layer, and its router biases need padding."""
    sizes = checkpoints.cuda_sizes("glm4_moe") | {"num_nextn_predict_layers": 1}
    first = checkpoints.write(folder / "before", "glm4_moe", **sizes)
    return Version(first), Version(retrained(first, folder / "after"))


def restored(engine, version):
    """Undoes what an earlier test has done to a shared daemon."""
    body = {"model_path": str(version.folder), "weight_version": "0"}
    engine.post("/update_weights_from_disk", body)
    engine.post("/continue_generation", {})
    return engine
