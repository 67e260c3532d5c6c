"""How one worker wakes another: each sleeps on a named pipe of its own."""

import posix
import selectors
import weakref
from contextlib import suppress

from guardrail._shared.folder import Folder


class WakeUpPipes:
    """The pipes of one server's workers, by index.

    It calls `posix`, as gevent and eventlet patch `os` into functions that may switch greenlets.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._descriptors: dict[int, int] = {}

    def notify(self, index: int) -> None:
        # A full pipe will wake its worker anyway, and any other failure only until the next tick.
        with suppress(OSError):
            posix.write(self.open(index), b".")

    def wait(self, index: int, seconds: float) -> None:
        """Sleeps until that worker is notified, or for at most `seconds`."""
        with selectors.DefaultSelector() as selector:
            selector.register(self.open(index), selectors.EVENT_READ)
            if selector.select(seconds):
                with suppress(BlockingIOError):
                    posix.read(self.open(index), 4096)

    def open(self, index: int) -> int:
        if index not in self._descriptors:
            descriptor = self._folder.open_pipe(index)
            # Closed any sooner, its number could be a client's socket when a thread next writes.
            weakref.finalize(self, posix.close, descriptor).atexit = False
            self._descriptors[index] = descriptor
        return self._descriptors[index]
