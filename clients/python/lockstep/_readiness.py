"""Waiting for a daemon's gRPC health service to say that it serves."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import grpc

from lockstep._errors import UnavailableError

POLL_SECONDS = 0.1

_CHECK = "/grpc.health.v1.Health/Check"
_SERVING = b"\x08\x01"  # HealthCheckResponse(status=SERVING), encoded


class Wait:
    """One wait, for either client, which calls `check` within `attempt` until it is `ready`."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        self._deadline = time.monotonic() + timeout
        self._reason = "it does not answer"

    def check(self, channel: Any) -> Any:
        seconds = max(self._deadline - time.monotonic(), 1)  # Even the last try may connect.
        return channel.unary_unary(_CHECK)(b"", timeout=seconds)

    def ready(self, reply: bytes) -> bool:
        self._reason = "it is loading, draining, asleep or without whole weights"
        return reply == _SERVING

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            self._reason = error.details()

    def require_time_left(self) -> None:
        if time.monotonic() >= self._deadline:
            raise UnavailableError(
                f"the daemon at {self._address} was not ready within {self._timeout:g} s: "
                f"{self._reason}",
                "UNAVAILABLE",
            )
