"""This client's pauses and resumes, and the replicas that have missed them."""

from collections.abc import Iterable

from lockstep._replicas.connection import Connection


class Pauses:
    """Holders are shared, so either is forgotten once the replicas show that another undid it."""

    def __init__(self) -> None:
        self._paused: dict[str, set[str]] = {}  # by holder, the instances that are known to have it
        self._unresumed: dict[str, set[str]] = {}  # by holder, the addresses that missed the resume

    def forget_resume(self, holder: str) -> None:
        self._unresumed.pop(holder, None)

    def note_pause(self, holder: str) -> None:
        """Call it after a survey, so that no report from before the last resume is yet to come."""
        self._paused.setdefault(holder, set())

    def note_takers(self, holder: str, takers: Iterable[Connection]) -> None:
        """Call it after a survey, so that no report from before the pause is yet to come."""
        self._paused.get(holder, set()).update(each.report.info.instance_id for each in takers)

    def note_resume(self, holder: str, missed: set[str]) -> None:
        self._paused.pop(holder, None)
        self._unresumed[holder] = missed

    def observe(self, members: list[Connection]) -> None:
        for holder, known in list(self._paused.items()):
            held = {e.report.info.instance_id for e in members if _holds(e, holder)}
            if any(each.report.info.instance_id in known - held for each in members):
                del self._paused[holder]
            else:
                known |= held
        for holder, missed in list(self._unresumed.items()):
            missed -= {each.address for each in members if not _holds(each, holder)}
            if not missed or any(_holds(e, holder) and e.address not in missed for e in members):
                del self._unresumed[holder]

    def missed_pause(self, connection: Connection) -> bool:
        return any(known and not _holds(connection, name) for name, known in self._paused.items())

    def missed_resumes(self, connection: Connection) -> list[str]:
        return [name for name, missed in self._unresumed.items() if connection.address in missed]


def _holds(connection: Connection, holder: str) -> bool:
    return holder in connection.report.info.pause_holders
