"""Keeps the daemons of a data-parallel trainer on the trainer's weights."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from lockstep import _ranks
from lockstep._client import Client
from lockstep._errors import LockstepError, UnavailableError
from lockstep._requests import GenerateOptions
from lockstep._results import Completion, Weights

Result = TypeVar("Result")

_ATTEMPTS = 3
_POLL_SECONDS = 0.5

_log = logging.getLogger("lockstep")


class Daemons:
    """Each rank has one, with a client of its own daemon, which other ranks may share.

    Every rank holds all of the weights, as under DDP.
    """

    def __init__(
        self, client: Client, rank: int, state_dict: Callable[[], Mapping[str, Any]], timeout: float
    ) -> None:
        """`timeout` is how many seconds a daemon may take to come back."""
        self._client, self._rank, self._state_dict = client, rank, state_dict
        self._timeout = timeout
        self._senders = {0}  # one rank for each daemon, as far as they are known
        self._version, self._hash = "", ""

    def publish(self, version: str) -> None:
        """Updates each daemon once. Every rank must call this, and all return or raise alike."""
        _ranks.gather(None)  # No rank is still sampling.
        self._version = version
        self._hash = self._send_from(self._senders)[0]
        # An address does not identify a daemon across hosts. One that is still behind is a new one.
        tried = set()
        while behind := self._behind():
            rank, served = min(behind.items())
            if rank in tried:
                raise LockstepError(
                    f"after an update, rank {rank}'s daemon serves version {served.version!r} with "
                    f"hash {served.hash}, and rank 0 sent {version!r} with hash {self._hash}. The "
                    "ranks' weights or the daemons' precision differ, or another client is "
                    "updating that daemon",
                    "FAILED_PRECONDITION",
                )
            tried.add(rank)
            self._senders.add(rank)
            self._send_from({rank})

    def sample(self, prompts: Sequence[list[int]], options: GenerateOptions) -> list[Completion]:
        """One whole sample for each prompt, all from the published weights. It is no collective.

        A daemon that has restarted gets the weights again, and the seeds then give the samples that
        it would have given.
        """
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._sample(prompts, options)
            except (UnavailableError, _UnusableSampleError) as error:
                _log.warning("sending the weights again: %s", error)
                self._send()
        return self._sample(prompts, options)

    def _sample(self, prompts: Sequence[list[int]], options: GenerateOptions) -> list[Completion]:
        samples = [each.completions[0] for each in self._client.generate_batch(prompts, **options)]
        for index, sample in enumerate(samples):
            name = f"sample {index} of rank {self._rank}"
            if sample.finish_reason == "abort":
                raise _UnusableSampleError(f"{name} was aborted by the daemon", "ABORTED")
            for span in sample.weight_versions:
                if span.weight_hash != self._hash:
                    raise _UnusableSampleError(
                        f"{name} comes from version {span.weight_version!r} with hash "
                        f"{span.weight_hash}, and the trainer sent {self._version!r} with hash "
                        f"{self._hash}. The daemon has restarted, or another client is updating it",
                        "FAILED_PRECONDITION",
                    )
        return samples

    def _send_from(self, ranks: set[int]) -> list[str]:
        """The hash that each rank's update gave, or "" if it sent none."""
        own = _ranks.together(lambda: self._send().hash if self._rank in ranks else "")
        return _ranks.gather(own)

    def _send(self) -> Weights:
        def send() -> Weights:
            self._client.info()  # It is the cheap way to find that the daemon is still away.
            return self._client.update_weights(self._state_dict(), self._version)

        return self._until_available(send)

    def _behind(self) -> dict[int, Weights]:
        """The ranks whose daemons serve something else, and what that is."""
        info = _ranks.together(lambda: self._until_available(self._client.info))
        served = _ranks.gather(Weights(info.weight_version, info.weight_hash))
        wanted = Weights(self._version, self._hash)
        return {rank: weights for rank, weights in enumerate(served) if weights != wanted}

    def _until_available(self, call: Callable[[], Result]) -> Result:
        deadline = None
        while True:
            try:
                return call()
            except UnavailableError as error:
                if deadline is None:
                    deadline = time.monotonic() + self._timeout
                    _log.warning("waiting up to %g s for the daemon: %s", self._timeout, error)
                if time.monotonic() >= deadline:
                    error.add_note(f"It did not come back within daemon_timeout={self._timeout}.")
                    raise
            time.sleep(_POLL_SECONDS)


class _UnusableSampleError(LockstepError):
    """Sampling again may help."""
