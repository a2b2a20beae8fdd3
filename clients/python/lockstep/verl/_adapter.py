"""A worker's side of its replica: it sends the weights, and wakes the daemon."""

import functools
import os
from typing import Any

import ray
import torch.distributed as distributed
from torch import nn
from verl.utils.device import get_torch_device
from verl.workers.rollout.base import BaseRollout

from lockstep import _ranks
from lockstep._client import Client
from lockstep._results import ServerInfo, Trace
from lockstep.torch import update_weights
from lockstep.verl._engine import AlignedEngine
from lockstep.verl._options import NAME
from lockstep.verl._server import actor_name


class Adapter(BaseRollout):  # type: ignore[misc]
    """Every rank makes the same calls. Each replica's first rank acts on them, on its own node."""

    def __init__(self, config: Any, model_config: Any, device_mesh: Any, **_: Any) -> None:
        if os.environ.get("VERL_ENGINE_VENDOR") != NAME:
            raise ValueError(
                "actor_rollout_ref.rollout.name is 'lockstep', and the trainer is not Lockstep's, "
                "so nothing would align the actor; set trainer.v1.trainer_mode to lockstep_sync or "
                "lockstep_colocate_async, and leave trainer.use_v1 on"
            )
        super().__init__(config, model_config, device_mesh)
        size = self.config.tensor_model_parallel_size * self.config.data_parallel_size
        self.replica_rank, place = divmod(distributed.get_rank(), size)
        self.is_leader_rank = place == 0
        self._leaders = range(0, distributed.get_world_size(), size)
        self._step, self._hash = 0, ""

    async def resume(self, tags: list[str]) -> None:
        # An update allocates the weights by itself, and the KV cache comes after it.
        if self.is_leader_rank and "kv_cache" in tags:
            await self._server.wake_up.remote()

    async def release(self) -> None:
        if self.is_leader_rank:
            await self._server.sleep.remote()

    async def update_weights(
        self, weights: AlignedEngine, global_steps: int | None = None, **_: Any
    ) -> None:
        """`weights` is what AlignedEngine.get_per_tensor_param gives."""
        first = not self._hash
        if global_steps is not None:  # Without one, verl sends the same weights again.
            self._step = global_steps
        if first:
            _ranks.together(lambda: weights.require_agreement(self._relay.info()))
        self._hash = self._send(weights.module)
        weights.served_step = self._step
        if self.is_leader_rank:
            await self._server.set_global_steps.remote(self._step)

    def prepare_trace(self, model: nn.Module) -> tuple[Client, str]:
        """Wakes the daemons with the model's weights. Also says so if those are not the last."""
        get_torch_device().empty_cache()
        sampled_with, now = self._hash, self._send(model)
        _ranks.together(lambda: self.is_leader_rank and ray.get(self._server.wake_up.remote()))
        changed = (
            f"The actor's weight hash was {sampled_with} in the rollout and is {now} now, although "
            "the optimizer has not stepped, so something else has changed the weights. "
        )
        return self._relay, "" if now == sampled_with else changed

    def _send(self, model: nn.Module) -> str:
        get_torch_device().synchronize()  # verl offloads parameters without waiting for the copy.
        client = _ranks.together(lambda: self._client)
        return update_weights(model, client, self._step, senders=self._leaders).hash

    @functools.cached_property
    def _server(self) -> Any:
        """It starts after the workers."""
        return ray.get_actor(actor_name(self.replica_rank))

    @functools.cached_property
    def _relay(self) -> Client:
        return _Relay(self._server)

    @functools.cached_property
    def _client(self) -> Client:
        if not self.is_leader_rank:  # It only takes part in the gathers.
            return self._relay
        address, key = ray.get(self._server.credentials.remote())
        return Client(address, api_key=key)


class _Relay(Client):
    """Makes two calls through the server's actor, since other nodes cannot reach the daemon."""

    def __init__(self, server: Any) -> None:
        super().__init__()
        self._server = server

    def info(self) -> ServerInfo:
        info: ServerInfo = ray.get(self._server.info.remote())
        return info

    def trace(self, token_ids: Any, **options: Any) -> Trace:
        trace: Trace = ray.get(self._server.trace.remote(token_ids, **options))
        return trace

    def _connected(self) -> Any:
        raise RuntimeError("only a replica's first worker has a connection to its daemon")
