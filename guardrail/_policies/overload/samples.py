"""Answers, summed over stretches of time."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from guardrail._policies.overload.backlog import variability


class SampleWindow(NamedTuple):
    seconds: float
    answers: int
    latencies: float  # their sum
    squares: float
    fastest: float
    in_flight: int  # at the end
    growth: int  # of in_flight

    @property
    def throughput(self) -> float:
        return self.answers / self.seconds

    @property
    def latency(self) -> float:
        return self.latencies / self.answers

    @property
    def slow_share(self) -> float:
        """The share of the answers that bear the latency, where the rest are instant."""
        return self.latencies**2 / self.squares / self.answers if self.squares > 1e-18 else 1.0

    @property
    def variability(self) -> float:
        return variability(self.answers, self.latencies, self.squares)


def merged(spans: Sequence[SampleWindow]) -> SampleWindow:
    seconds, answers, latencies, squares, fastest, in_flight, growth = zip(*spans, strict=True)
    sums = sum(seconds), sum(answers), sum(latencies), sum(squares)
    return SampleWindow(*sums, min(fastest), in_flight[-1], sum(growth))


class OpenWindow:
    """It is due once it has both enough answers and enough seconds."""

    __slots__ = ("began", "began_with", "_ends", "_needs", "_answers", "_sum", "_squares", "_least")

    def __init__(self, now: float, in_flight: int, answers: int, seconds: float) -> None:
        self.began, self.began_with = now, in_flight
        self._needs, self._ends = answers, now + seconds
        self._answers, self._sum, self._squares, self._least = 0, 0.0, 0.0, inf

    def add(self, now: float, latency: float, count: int = 1) -> bool:
        """Says whether it is due."""
        self._answers += count
        self._sum += count * latency
        self._squares += count * latency * latency
        if latency < self._least:
            self._least = latency
        return now > self._ends and self._answers >= self._needs

    def extend(self, answers: int) -> None:
        self._needs = self._answers + answers

    def so_far(self, now: float, in_flight: int) -> SampleWindow:
        sums = self._answers, self._sum, self._squares, self._least
        return SampleWindow(now - self.began, *sums, in_flight, in_flight - self.began_with)
