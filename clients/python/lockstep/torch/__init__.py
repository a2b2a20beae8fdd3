"""The daemon's arithmetic in a stock transformers model. See docs/training.md."""

from lockstep import _trainer_requirements  # noqa: F401
from lockstep.torch._align import align
from lockstep.torch._devices import set_num_threads
from lockstep.torch._difference import Difference, first_difference
from lockstep.torch._hash import weight_hash
from lockstep.torch._logprobs import token_logprobs
from lockstep.torch._replay import record_routes, replay_routes
from lockstep.torch._sequence import sequence_logprobs
from lockstep.torch._sharding import fully_shard
from lockstep.torch._sync import update_weights

__all__ = [
    "Difference",
    "align",
    "first_difference",
    "fully_shard",
    "record_routes",
    "replay_routes",
    "sequence_logprobs",
    "set_num_threads",
    "token_logprobs",
    "update_weights",
    "weight_hash",
]
