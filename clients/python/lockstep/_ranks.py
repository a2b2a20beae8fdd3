"""Agreement among the ranks of torch.distributed. Every rank must make each of these calls."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from lockstep._errors import LockstepError
from lockstep._results import ServerInfo

Result = TypeVar("Result")


def own() -> int:
    """This process's rank. It is no collective."""
    import torch.distributed as distributed

    return distributed.get_rank() if distributed.is_initialized() else 0


def gather(value: Result) -> list[Result]:
    """Each rank's value, in order of rank. A process with no group is the only rank."""
    import torch.distributed as distributed

    if not distributed.is_initialized():
        return [value]
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def one_for_each_daemon(infos: Mapping[int, ServerInfo]) -> dict[int, ServerInfo]:
    """Of ranks whose clients share a daemon, the lowest. Two updates would wait for each other.

    It is no collective.
    """
    firsts, taken = {}, set[str]()
    for rank, info in sorted(infos.items()):
        instances = set(info.instance_id.split(",")) - {""}  # several, for a client of replicas
        if taken.isdisjoint(instances):
            firsts[rank] = info
            taken |= instances
    return firsts


def together(work: Callable[[], Result]) -> Result:
    """If `work` raises on one rank, all raise, so that none is left waiting in a collective."""
    try:
        result = work()
    except Exception as error:
        gather(error if isinstance(error, LockstepError) else RuntimeError(repr(error)))
        raise
    errors: list[Exception | None] = gather(None)
    for rank, failure in enumerate(errors):
        if failure is not None:
            failure.add_note(f"It was raised on rank {rank}.")
            raise failure
    return result
