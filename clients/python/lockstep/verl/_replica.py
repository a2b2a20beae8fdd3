"""Starts a daemon on the GPUs of a replica's workers."""

import asyncio
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.plugin.platform import get_platform
from verl.workers.rollout.replica import RolloutMode, RolloutReplica

from lockstep.verl._server import Server, actor_name

_WATCH_SECONDS = 1


class _Place(NamedTuple):
    node_id: str
    host: str
    gpu: str


def _place_of(_worker: Any) -> _Place:
    context = ray.get_runtime_context()
    [gpu] = context.get_accelerator_ids()[get_platform().ray_resource_name()]
    return _Place(context.get_node_id(), ray.util.get_node_ip_address().strip("[]"), gpu)


class Replica(RolloutReplica):  # type: ignore[misc]
    """One daemon, with a rank for each worker."""

    async def launch_servers(self) -> None:
        if self.rollout_mode != RolloutMode.HYBRID:
            raise ValueError(
                f"a replica is {self.rollout_mode.value}, and Lockstep's share their GPUs with the "
                "actor; use vllm or sglang for reward models and teachers"
            )
        places = await asyncio.gather(*(w.__ray_call__.remote(_place_of) for w in self.workers))
        size = self.gpus_per_replica_node
        nodes = [places[first : first + size] for first in range(0, len(places), size)]
        if any(place.node_id != node[0].node_id for node in nodes for place in node):
            raise ValueError(
                f"a replica's {self.world_size} GPUs straddle nodes of {self.gpus_per_node}; make "
                "actor_rollout_ref.rollout.tensor_model_parallel_size divide that number"
            )
        self.servers = [self._server(rank, node[0]) for rank, node in enumerate(nodes)]
        try:
            await self._start(nodes)
        finally:
            removals = (server.remove_files.remote() for server in self.servers)
            await asyncio.gather(*removals, return_exceptions=True)
        # verl tells replicas apart by this, and loopback addresses repeat across nodes.
        self._server_address = actor_name(self.replica_rank)
        self._server_handle = self.servers[0]

    def _server(self, node_rank: int, place: _Place) -> Any:
        actor: Any = ray.remote(Server).options(
            name=actor_name(self.replica_rank, node_rank),
            scheduling_strategy=NodeAffinitySchedulingStrategy(place.node_id, soft=False),
            # Requests wait in the actor while it is asleep, and must leave room for the wake-up.
            max_concurrency=1_000_000,
        )
        return actor.remote(self.config, self.model_config)

    async def _start(self, nodes: list[list[_Place]]) -> None:
        platform, first = get_platform(), self.servers[0]
        flags: dict[str, Any] = {
            "device": platform.device_name,
            "tensor_parallel_size": self.config.tensor_model_parallel_size,
        }
        # The groups of one daemon always share out the experts.
        if self.config.data_parallel_size > 1 or self.config.expert_parallel_size > 1:
            flags["expert_parallel_size"] = self.world_size
        if self.nnodes > 1:
            host = nodes[0][0].host
            port = await first.free_port.remote(host)
            flags |= {"nnodes": self.nnodes, "master_addr": host, "master_port": port}
        starts = []
        for rank, (server, node) in enumerate(zip(self.servers, nodes, strict=True)):
            visible = {platform.visible_devices_envvar(): ",".join(place.gpu for place in node)}
            starts.append(server.start.remote(flags | {"node_rank": rank}, visible))
        await asyncio.gather(*starts)
        # The first node would wait for minutes for one whose daemon has failed.
        connected = asyncio.ensure_future(first.connect.remote())
        while not (await asyncio.wait([connected], timeout=_WATCH_SECONDS))[0]:
            await asyncio.gather(*(server.require_running.remote() for server in self.servers[1:]))
        connected.result()

    # The first node's daemon speaks for all the ranks.

    async def sleep(self) -> None:
        await self._server_handle.sleep.remote()

    async def wake_up(self) -> None:
        await self._server_handle.wake_up.remote()

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        await self._server_handle.abort_all_requests.remote(reject_request)

    async def resume_generation(self) -> None:
        await self._server_handle.resume_generation.remote()

    async def clear_kv_cache(self) -> None:
        await self._server_handle.clear_kv_cache.remote()

    async def start_profile(self, **_: Any) -> None:
        """verl calls it whenever it profiles the actor. Its profilers do not reach the daemon."""

    async def stop_profile(self) -> None:
        """Likewise."""
