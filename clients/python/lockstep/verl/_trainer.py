"""verl's trainers, with Lockstep's workers and metrics, and an order of samples that repeats."""

import collections
from typing import Any

import ray
from omegaconf import open_dict
from verl.trainer.ppo.v1 import (
    PPOTrainer,
    PPOTrainerColocateAsync,
    PPOTrainerSync,
    register_trainer,
)
from verl.utils import tensordict_utils
from verl.utils.import_utils import load_class_from_fqn
from verl.workers.engine_workers import ActorRolloutRefWorker

from lockstep.verl import _options
from lockstep.verl._agent_loops import AgentLoopManager, ResumingServerClient, ServerClient
from lockstep.verl._worker import AlignedWorker


class _Trainer(PPOTrainer):  # type: ignore[misc]
    _mode: str  # verl's name for the trainer, by which it also chooses what to do
    _client: type

    def __init__(self, config: Any) -> None:
        _options.check(config)
        agent = config.actor_rollout_ref.rollout.agent
        manager = agent.get("agent_loop_manager_class") or "lockstep.verl.AgentLoopManager"
        if not issubclass(load_class_from_fqn(manager), AgentLoopManager):
            raise ValueError(
                f"actor_rollout_ref.rollout.agent.agent_loop_manager_class is {manager}; derive it "
                "from lockstep.verl.AgentLoopManager, which seeds and records the samples"
            )
        with open_dict(agent):
            agent.agent_loop_manager_class = manager
        config.trainer.v1.trainer_mode = self._mode
        super().__init__(config)
        self._prompts: collections.Counter[int] = collections.Counter()  # by step

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        for role, worker in self.role_worker_mapping.items():
            if worker.__ray_actor_class__ is ActorRolloutRefWorker:
                self.role_worker_mapping[role] = ray.remote(AlignedWorker)

    def get_llm_client(self) -> Any:
        return self.llm_server_manager.get_client(client_cls=self._client)

    def _fetch_one_gen_batch(self) -> Any:
        """Names the prompts by their step and their place in it, where verl draws random ids."""
        self._require_daemons()
        batch, step = super()._fetch_one_gen_batch(), self.global_steps
        places = range(self._prompts[step], self._prompts[step] + len(batch))
        self._prompts[step] = places.stop
        uids = [f"{step:06}-{place:06}" for place in places]
        tensordict_utils.assign_non_tensor_stack(batch, "uid", uids)
        return batch

    def _validate(self, *args: Any, **kwargs: Any) -> Any:
        scores = super()._validate(*args, **kwargs)
        self._require_daemons()
        return scores

    def _require_daemons(self) -> None:
        """verl drops the samples of a dead daemon, and may ask for others without end."""
        replicas = self.llm_server_manager.get_replicas()
        ray.get([server.require_running.remote() for each in replicas for server in each.servers])

    def _balance_batch(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        # Samples come in the order in which they finished, which would decide the mini-batches and
        # the order in which gradients are summed.
        batch.reorder(sorted(range(len(batch)), key=batch.keys.__getitem__))
        return super()._balance_batch(batch, *args, **kwargs)

    def step(self, metrics: dict[str, Any], timing_raw: dict[str, Any]) -> Any:
        batch = super().step(metrics, timing_raw)
        metrics.update(self.actor_rollout_wg.take_lockstep_metrics()[0])
        return batch


@register_trainer("lockstep_sync")
class SyncTrainer(_Trainer, PPOTrainerSync):  # type: ignore[misc]
    """verl's `sync` trainer, on Lockstep."""

    _mode, _client = "sync", ServerClient


@register_trainer("lockstep_colocate_async")
class ColocateAsyncTrainer(_Trainer, PPOTrainerColocateAsync):  # type: ignore[misc]
    """verl's `colocate_async` trainer, with partial rollouts, on Lockstep."""

    _mode, _client = "colocate_async", ResumingServerClient
