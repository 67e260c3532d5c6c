"""The part of every wait that is no queue, as a proxy's slow clock gives. It is taken off."""

from math import inf

from guardrail._core.request import QueueWait

_NO_QUEUE_AFTER = 2.0  # seconds of refusing everything; a storm of retries is over sooner


class WaitOffset:
    """The shortest wait that a header has shown, or one that refusals have failed to shorten."""

    def __init__(self) -> None:
        self._offsets = [inf, 0.0]  # of headers, and of the server's own signals
        self._refusing: tuple[float, float] | None = None  # since when, and the wait then

    def queued(self, wait: QueueWait) -> float:
        """The part of a wait that was spent in a queue."""
        offset = self._offsets[wait.trusted] = min(self._offsets[wait.trusted], wait.seconds)
        return wait.seconds - offset

    def forget(self) -> None:
        """For when it hides a real queue, as on a worker that started behind one."""
        self._offsets = [0.0, 0.0]

    def note_decision(self, now: float, wait: QueueWait, is_refused: bool) -> None:
        if not is_refused:
            self._refusing = None
            return
        since, before = self._refusing = self._refusing or (now, wait.seconds)
        if now - since > _NO_QUEUE_AFTER:
            if abs(wait.seconds - before) < (now - since) / 2:
                self._offsets[wait.trusted] = min(wait.seconds, before)
            self._refusing = None
