"""Which guard this process serves with, so that dependencies can keep their state beside it."""

import weakref
from dataclasses import dataclass

from guardrail._runtime.runtime import Gate


@dataclass(slots=True)
class Serving:
    gate: "weakref.ref[Gate] | None" = None
    on_a_server: bool = False
    visits: int = 0  # grows when a guard joins a server, and with each request of a test client


serving = Serving()


def note_serving(gate: Gate, on_a_server: bool) -> None:
    """The first guard to join a real server stays; under test clients the latest one counts."""
    if not (serving.on_a_server and serving_gate()):
        serving.gate, serving.on_a_server = weakref.ref(gate), on_a_server
        serving.visits += 1


def serving_gate() -> Gate | None:
    return serving.gate() if serving.gate else None
