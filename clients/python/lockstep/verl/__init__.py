"""Lockstep as verl's rollout and trainer. Importing this registers them; see docs/verl.md."""

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

from lockstep import _trainer_requirements  # noqa: F401
from lockstep.mismatch import MismatchError
from lockstep.verl._adapter import Adapter
from lockstep.verl._agent_loops import AgentLoopManager
from lockstep.verl._options import NAME
from lockstep.verl._replica import Replica
from lockstep.verl._trainer import ColocateAsyncTrainer, SyncTrainer

RolloutReplicaRegistry.register(NAME, lambda: Replica)
_ROLLOUT_REGISTRY[NAME, "async"] = f"{Adapter.__module__}.{Adapter.__name__}"

__all__ = ["AgentLoopManager", "ColocateAsyncTrainer", "MismatchError", "SyncTrainer"]
