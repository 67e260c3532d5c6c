"""The one script that does all in Redis, and how a batch of operations becomes one call of it."""

import json
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from hashlib import blake2b, sha1
from pathlib import Path
from time import monotonic
from typing import Any, Generic, TypeVar

T = TypeVar("T")
# A kind of key and a client, which is hashed with the secret. Or else a key's whole name.
Key = tuple[str, bytes] | str
Replies = list[tuple[bool, Any]]  # for each operation, whether it ran, and its reply or error

_LAYOUT = "v1"  # in every key, so that servers of another layout never misread them
_HASH_SIZE = 16
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Operation(Generic[T]):
    """One call of a function in the script. `read` turns the reply into the result.

    It is done when its caller may go on, which can be before Redis has run it.
    """

    __slots__ = (
        *("call", "keys", "_read", "result", "error", "is_done", "on_done", "queued_at"),
        *("follows", "may_have_run", "is_followed_up", "_settled", "_on_settled"),
    )

    def __init__(
        self,
        call: list[object],
        keys: Sequence[Key],
        read: Callable[[Any], T] = lambda reply: reply,
        is_followed_up: bool = False,
    ) -> None:
        """`call` is "PART.FUNCTION", and the arguments. To follow it up is to read a late reply."""
        self.call, self.keys, self._read, self.is_followed_up = call, keys, read, is_followed_up
        self.result: T | None = None
        self.error: str | None = None
        self.is_done = self.may_have_run = False
        self.follows = False  # it depends on the one before it, and so must share its batch
        self.on_done: list[Callable[[], object]] = []
        self.queued_at = 0.0
        self._settled: T | None = None
        self._on_settled: list[Callable[[T], object]] = []

    def finish(self, reply: object = None, error: str | None = None) -> None:
        try:
            self.result, self.error = None if error else self._read(reply), error
        except (OSError, TypeError, ValueError) as problem:
            self.error = str(problem)
        self.is_done = True
        self._settle(self.result)
        while self.on_done:
            self.on_done.pop(0)()

    def settle_late(self, reply: object) -> None:
        """Records a reply that has come after the caller went on. `result` stays as it was."""
        self._settle(self._read(reply))

    def when_settled(self, function: Callable[[T], object]) -> None:
        """Calls the function with what Redis did, as soon as that is known, which may be never."""
        self._on_settled.append(function)
        self._settle(None)

    def _settle(self, result: T | None) -> None:
        if result is not None:
            self._settled = result
        while self._on_settled and self._settled is not None:
            with suppress(IndexError):  # another thread has taken it
                self._on_settled.pop()(self._settled)


class Script:
    """Clients are hashed with the user's secret.

    Without one, each worker proposes a random secret, and adopts the one that Redis already holds.
    So the servers agree, and agree again after a flush.
    """

    def __init__(self, name: str, secret: str | None) -> None:
        # A cluster keeps keys with the same {tag} on one node, as a script needs them.
        self.prefix = f"guardrail:{{{name}}}:{_LAYOUT}:"
        self._time: tuple[float, float] | None = None  # Redis's, and when it was read
        self.use_secret(secret or secrets.token_hex(32), is_own=bool(secret))

    def command(self, batch: Sequence[Operation[Any]], with_source: bool) -> list[bytes]:
        """Returns the words of the command that runs the batch."""
        prefix, (proposal, hasher) = self.prefix, self._secret
        keys, has_clients = [f"{prefix}secret", f"{prefix}clock"], False
        for operation in batch:
            for key in operation.keys:
                if not isinstance(key, str):
                    digest, has_clients = hasher.copy(), True
                    digest.update(key[1])
                    key = f"{key[0]}:{digest.hexdigest()}"
                keys.append(prefix + key)
        calls = _encode([[len(each.keys), *each.call] for each in batch])
        secret = proposal if has_clients else ""
        script = ("EVAL", _source()) if with_source else ("EVALSHA", _digest())
        earliest = self._time[0] + monotonic() - self._time[1] if self._time else 0
        words = *script, str(len(keys)), *keys, secret, calls, f"{earliest:.3f}"
        return [each.encode() for each in words]

    def replies(self, text: bytes) -> Replies | None:
        """Returns whether each operation ran, with its reply. None if the batch must go again."""
        reply = json.loads(text.decode())
        if isinstance(reply, str):
            self.use_secret(reply, is_own=False)
            return None
        self._time = reply.pop(), monotonic()
        return reply  # type: ignore[no-any-return]

    def use_secret(self, secret: str, is_own: bool) -> None:
        key = blake2b(secret.encode(errors="backslashreplace")).digest()  # it may be of any length
        self._secret = "" if is_own else secret, blake2b(key=key, digest_size=_HASH_SIZE)


@cache
def _source() -> str:
    found = sorted(Path(__file__).parents[1].glob("*/*.lua"))  # each feature has its own part
    parts = {path.stem: path.read_text("utf-8") for path in found}
    common, batch = parts.pop("common"), parts.pop("batch")
    # Redis runs the whole script for each call, so a part defines its functions only when needed.
    lazy = (f"function parts.{name}()\n{text}end\n" for name, text in parts.items())
    return "".join((common, *lazy, batch))


@cache
def _digest() -> str:
    return sha1(_source().encode(), usedforsecurity=False).hexdigest()
