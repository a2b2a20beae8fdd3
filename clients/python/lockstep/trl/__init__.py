"""TRL's GRPOTrainer, with its rollouts, weight sync and log-probs through Lockstep."""

from lockstep import _trainer_requirements  # noqa: F401
from lockstep.mismatch import MismatchError
from lockstep.trl._trainer import GRPOTrainer

__all__ = ["GRPOTrainer", "MismatchError"]
