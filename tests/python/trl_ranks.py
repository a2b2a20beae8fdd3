"""Runs TRL's trainer in two processes, over Gloo."""

import datetime
import multiprocessing
import os

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch import distributed
from torch.distributed.tensor import DTensor

import lockstep
from lockstep.torch import weight_hash
from tests.python.trl_runs import EQUAL_BITS, logged, make_trainer


class Job:
    """One rank's view of a model, a folder for the results, and a daemon for each rank."""

    def __init__(self, folder, out, addresses, **config):
        self.folder, self.out, self.addresses = folder, out, addresses
        self.config = {"ddp_backend": "gloo", "max_steps": 2} | config

    def make(self, address=None, **options):
        client = lockstep.Client(address or self.addresses[distributed.get_rank()], timeout=600)
        return make_trainer(self.folder, client, self.out, **self.config | options)

    def train(self, checkpoint=None, **options):
        trainer = self.make(**options)
        trainer.train(checkpoint and str(self.out / f"checkpoint-{checkpoint}"))
        assert set(logged(trainer, EQUAL_BITS)) - {None} == {1}
        assert min(logged(trainer, "grad_norm")) > 0
        assert is_sharded(trainer.model) == bool(trainer.args.fsdp or "FSDP_VERSION" in os.environ)
        return trainer


def is_sharded(model):
    return all(isinstance(parameter, DTensor) for parameter in model.parameters())


def assert_served(trainer, version):
    info = trainer.client.info()
    expected = version, weight_hash(trainer.model, info.precision)
    assert (info.weight_version, info.weight_hash) == expected


def on_two_ranks(function, folder, *arguments):
    """Calls function(rank, *arguments) in each. They meet in `folder`."""
    multiprocessing.set_forkserver_preload([__name__])  # The imports take longer than a run.
    torch.multiprocessing.start_processes(
        _run, (function, folder, arguments), nprocs=2, start_method="forkserver"
    )


def _run(rank, function, folder, arguments):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(minutes=5), world_size=2, rank=rank
    )
    _allow_fsdp_on_cpus()
    function(rank, *arguments)
    distributed.destroy_process_group()


def _allow_fsdp_on_cpus():
    """Takes the branch of AcceleratorState that is there for GPUs. All that follows is stock."""
    initialise = AcceleratorState.__init__

    def as_on_gpus(self, *args, fsdp_plugin=None, **kwargs):
        initialise(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = as_on_gpus
