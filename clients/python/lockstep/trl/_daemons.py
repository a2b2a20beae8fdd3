"""Keeps the daemons of a data-parallel trainer on the trainer's weights."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from lockstep import _ranks
from lockstep._client import Client
from lockstep._errors import LockstepError, UnavailableError
from lockstep._requests import GenerateOptions
from lockstep._results import Completion, ServerInfo, Weights

Result = TypeVar("Result")
Send = Callable[[str, set[int]], str]
"""Every rank calls it with a version. Those in the set update their daemons, and get the hash."""

_ATTEMPTS = 3
_POLL_SECONDS = 0.5

_log = logging.getLogger("lockstep")


class Daemons:
    """Each rank has one, with a client of a daemon or of replicas, which other ranks may share.

    The weights may be sharded, so sending them takes every rank. Each must make the same calls of
    `info`, `publish` and `sampling`, from which all return or raise alike.
    """

    def __init__(self, client: Client, send: Send, timeout: float) -> None:
        """`timeout` is how many seconds a daemon may take to come back."""
        self._client, self._send, self._timeout = client, send, timeout
        self._published = Weights("", "")

    def info(self) -> ServerInfo:
        """Of this rank's daemon, once every daemon answers."""
        return _ranks.together(self._info_when_available)

    def publish(self, version: str) -> None:
        """Updates each daemon once."""
        self._published = Weights(version, "")  # No daemon has that, so all are behind.
        self._catch_up()

    def sampling(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, which may call `sample` as often as this rank needs.

        Ranks meet only when each has either finished or found that its daemon needs the weights
        again. Those that have finished then help to send them, and wait for the others.
        """

        def work_and_help() -> Result:
            try:
                result = work()
            except Exception:
                self._help_others()
                raise
            self._help_others()
            return result

        return _ranks.together(work_and_help)

    def sample(
        self, prompts: Sequence[list[int]], max_tokens: Sequence[int], options: GenerateOptions
    ) -> list[Completion]:
        """One whole sample for each prompt, all from the published weights. See `sampling`.

        A daemon that has restarted gets the weights again, and the seeds then give the samples that
        it would have given.
        """
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._sample(prompts, max_tokens, options)
            except (UnavailableError, _UnusableSampleError) as error:
                _log.warning("sampling again, once the daemon has the weights: %s", error)
            _ranks.gather(True)
            self._catch_up()
        return self._sample(prompts, max_tokens, options)

    def _help_others(self) -> None:
        while any(_ranks.gather(False)):
            with contextlib.suppress(Exception):  # The rank that asked raises it, for all.
                self._catch_up()

    def _sample(
        self, prompts: Sequence[list[int]], max_tokens: Sequence[int], options: GenerateOptions
    ) -> list[Completion]:
        groups = self._client.generate_batch(
            prompts, per_prompt=[{"max_tokens": n} for n in max_tokens], use_tqdm=False, **options
        )
        samples, sent = [group.completions[0] for group in groups], self._published
        for index, sample in enumerate(samples):
            name = f"sample {index} of rank {_ranks.own()}"
            if sample.finish_reason == "abort":
                raise _UnusableSampleError(f"{name} was aborted by the daemon", "ABORTED")
            for span in sample.weight_versions:
                if span.weight_hash != sent.hash:
                    raise _UnusableSampleError(
                        f"{name} comes from version {span.weight_version!r} with hash "
                        f"{span.weight_hash}, and the trainer sent {sent.version!r} with hash "
                        f"{sent.hash}. The daemon has restarted, or another client is updating it",
                        "FAILED_PRECONDITION",
                    )
        return samples

    def _catch_up(self) -> None:
        """Sends the weights to the daemons that lack them. One may restart even meanwhile."""
        for _ in range(_ATTEMPTS):
            if not (behind := self._behind()):
                return
            send = functools.partial(self._send, self._published.version, set(behind))
            try:
                hashes = _ranks.gather(_ranks.together(send))
            except UnavailableError as error:
                _log.warning("sending the weights again: %s", error)
            else:
                first = self._published.hash or hashes[min(behind)]
                self._published = Weights(self._published.version, first)
        if behind := self._behind():
            (rank, served), sent = min(behind.items()), self._published
            raise LockstepError(
                f"after {_ATTEMPTS} updates, rank {rank}'s daemon serves version "
                f"{served.version!r} with hash {served.hash}, and rank 0 sent {sent.version!r} "
                f"with hash {sent.hash}. The ranks' weights or the daemons' precision differ, "
                "another client is updating that daemon, or it keeps failing",
                "FAILED_PRECONDITION",
            )

    def _behind(self) -> dict[int, Weights]:
        """What the daemons serve that lack the published weights, by the first rank of each."""
        infos = enumerate(_ranks.gather(self.info()))
        behind = {rank: info for rank, info in infos if Weights.parse(info) != self._published}
        firsts = _ranks.one_for_each_daemon(behind)
        return {rank: Weights.parse(info) for rank, info in firsts.items()}

    def _info_when_available(self) -> ServerInfo:
        deadline = None
        while True:
            try:
                return self._client.info()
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
