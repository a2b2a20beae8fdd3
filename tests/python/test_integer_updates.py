"""DeepSeek-V4's table of experts by token is the one tensor that holds integers."""

import pytest
import torch

import lockstep
from tests.e2e import checkpoints
from tests.families import FAMILIES
from tests.python.equality import emulated_kernels
from tests.python.updates import PROMPT

TABLE = "model.layers.0.mlp.gate.tid2eid"
EXPERTS = FAMILIES["deepseek_v4"].config["n_routed_experts"]


@pytest.fixture(scope="module")
def state():
    sizes = checkpoints.cuda_sizes("deepseek_v4")
    return checkpoints.make_model("deepseek_v4", **sizes).state_dict()


def hashed_routes(client):
    return client.score([*PROMPT, 0], return_routed_experts=True).routed_experts[:, 0].tolist()


@pytest.mark.parametrize("flags", [[], ["--expert-parallel-size=2"]], ids=["alone", "ranks"])
def test_the_table_travels_by_every_path_of_the_host(serve, checkpoint, state, flags):
    folder = checkpoint("deepseek_v4", cuda_sizes=True)
    client = serve(folder, "--enable-rl", *flags)
    first = client.info().weight_hash
    for shift, (transport, dtype) in enumerate(
        [("stream", torch.int64), ("shared_memory", torch.int64), ("stream", torch.int32)], 1
    ):
        table = (state[TABLE] + shift) % EXPERTS
        weights = client.update_weights(state | {TABLE: table.to(dtype)}, transport=transport)
        assert weights.hash != first
        assert hashed_routes(client) == table[PROMPT].tolist()
    assert client.update_weights_from_disk(folder).hash == first
    assert client.update_weights(state).hash == first

    with pytest.raises(lockstep.LockstepError, match="tid2eid: type F32, expected I32 or I64"):
        client.update_weights(state | {TABLE: state[TABLE].float()})
    assert hashed_routes(client) == state[TABLE][PROMPT].tolist()

    with pytest.raises(lockstep.LockstepError, match="tid2eid: token 0 has the experts"):
        client.update_weights({TABLE: torch.zeros_like(state[TABLE])}, partial=True)
    assert hashed_routes(client) == state[TABLE][PROMPT].tolist()
    assert client.update_weights(state).hash == first


def test_the_table_travels_between_devices(serve, checkpoint, state):
    client = serve(
        checkpoint("deepseek_v4", cuda_sizes=True),
        *["--enable-rl", "--device=cuda", "--num-kv-blocks=8", "--max-num-seqs=2"],
        *["--max-num-batched-tokens=16", "--expert-parallel-size=2"],
        program="lockstepd-emulated",
    )
    first = client.info().weight_hash
    changed = state | {TABLE: (state[TABLE] + 1) % EXPERTS}
    second = client.update_weights(changed).hash
    assert second != first
    with emulated_kernels():
        for transport in ["nccl", "cuda_ipc"]:
            assert client.update_weights(state, transport=transport).hash == first
            assert client.update_weights(changed, transport=transport).hash == second
