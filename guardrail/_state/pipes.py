"""How one worker wakes another: each sleeps on a named pipe of its own."""

import os
import selectors
import weakref
from contextlib import suppress

from guardrail._state.folder import Folder, close


class Bells:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._pipes: dict[int, int] = {}

    def ring(self, row: int) -> None:
        # A full bell has been rung enough, and a missed ring is made up for at the next tick.
        with suppress(OSError):
            os.write(self.pipe(row), b".")

    def wait(self, row: int, seconds: float) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self.pipe(row), selectors.EVENT_READ)
            if selector.select(seconds):
                with suppress(BlockingIOError):
                    os.read(self.pipe(row), 4096)

    def pipe(self, row: int) -> int:
        if row not in self._pipes:
            descriptor = self._folder.open_bell(row)
            # Closed any sooner, its number could be a client's socket by the time a thread rings.
            weakref.finalize(self, close, descriptor).atexit = False
            self._pipes[row] = descriptor
        return self._pipes[row]
