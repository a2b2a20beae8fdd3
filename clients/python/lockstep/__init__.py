"""Clients of the Lockstep daemon. `lockstep.torch` gives a trainer the daemon's arithmetic."""

from lockstep._async_client import AsyncClient
from lockstep._client import Client
from lockstep._errors import InvalidRequestError, LockstepError, OverloadedError, UnavailableError
from lockstep._prompts import Prompt
from lockstep._requests import GenerateOptions
from lockstep._results import (
    Completion,
    DraftCounts,
    Generation,
    Precision,
    ReplicaState,
    Score,
    ServerInfo,
    SpeculativeConfig,
    Trace,
    TracedValue,
    Weights,
    WeightSpan,
)
from lockstep._version import __version__

__all__ = [
    "AsyncClient",
    "Client",
    "Completion",
    "DraftCounts",
    "GenerateOptions",
    "Generation",
    "InvalidRequestError",
    "LockstepError",
    "OverloadedError",
    "Precision",
    "Prompt",
    "ReplicaState",
    "Score",
    "ServerInfo",
    "SpeculativeConfig",
    "Trace",
    "TracedValue",
    "UnavailableError",
    "WeightSpan",
    "Weights",
    "__version__",
]
