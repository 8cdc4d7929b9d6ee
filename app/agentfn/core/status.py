"""A job's status. The set is closed, so that callers can branch on it."""

from enum import StrEnum


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    COMPLETE = "complete"
    GAVE_UP = "gave_up"
    IMPOSSIBLE = "impossible"
    BUDGET_EXHAUSTED = "budget_exhausted"
    TIMED_OUT = "timed_out"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self not in (Status.QUEUED, Status.RUNNING)

    @property
    def resumable(self) -> bool:
        return self in (Status.BUDGET_EXHAUSTED, Status.TIMED_OUT, Status.FAILED)

    def __repr__(self) -> str:
        return repr(self.value)
