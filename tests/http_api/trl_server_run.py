"""Trains with TRL's own GRPOTrainer in server mode, and prints what each step saw, as JSON.

    python -m tests.http_api.trl_server_run FOLDER URL GRPC_ADDRESS OUT

TRL looks for vLLM when it is imported, so this needs a process of its own.
"""

import importlib.machinery
import json
import sys
import types
from unittest import mock

import datasets
import torch

import lockstep
from lockstep.torch import weight_hash
from tests.harness.daemon import free_ports
from tests.http_api import nccl_trainers

STEPS = 3


class Endpoint(nccl_trainers.VllmGroup):
    def __init__(self, init_info):
        super().__init__(init_info["master_port"], init_info["world_size"])
        self.group = self  # TRL drops its store on the way out.


def produce(iterator, group, src, post_iter_func):
    for chunk in nccl_trainers.pack_split(map(post_iter_func, iterator), 1 << 30):
        group.broadcast(chunk)


def stand_in_for_vllm():
    """The names that TRL imports. It calls those that are not None."""
    modules = {
        "vllm": dict.fromkeys(["LLM", "RequestOutput", "SamplingParams"]),
        "vllm.sampling_params": {"StructuredOutputsParams": None},
        "vllm.utils.network_utils": {"get_ip": lambda: nccl_trainers.HOST, "get_open_port": None},
        "vllm.distributed.weight_transfer.nccl_common": {"trainer_init": Endpoint},
        "vllm.distributed.weight_transfer.packed_tensor": {
            "packed_nccl_broadcast_producer": produce
        },
    }
    for name, members in modules.items():
        module = sys.modules[name] = types.ModuleType(name)
        spec = importlib.machinery.ModuleSpec(name, None)
        vars(module).update(members, __spec__=spec, __version__="0.35.0")


def train(folder, url, address, out):
    import trl
    from trl.generation.vllm_client import VLLMClient

    steps, client = [], lockstep.Client(address)

    def reward(completion_ids, **_):
        hashes = {"served": client.info().weight_hash, "trained": weight_hash(trainer.model)}
        steps.append(hashes | {"tokens": sum(map(len, completion_ids))})
        return [sum(ids) / len(ids) / 256 for ids in completion_ids]

    config = trl.GRPOConfig(
        out,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        vllm_group_port=free_ports(1)[0],
        max_steps=STEPS,
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=3,
        temperature=0.7,
        top_k=50,
        top_p=0.9,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_dict({"prompt": ["Hi" + "!" * i for i in range(STEPS)]})
    # TRL refuses to form a group from a CPU. A CUDA device without an index is never touched.
    connect = VLLMClient.init_communicator
    on_cuda = lambda self, device: connect(self, torch.device("cuda"))  # noqa: E731
    with mock.patch.object(VLLMClient, "init_communicator", on_cuda):
        trainer = trl.GRPOTrainer(folder, reward, config, train_dataset=data)
    trainer.train()
    return {"steps": steps, "masks": trainer.vllm_generation.return_sampling_mask}


if __name__ == "__main__":
    stand_in_for_vllm()
    print(json.dumps(train(*sys.argv[1:])))
