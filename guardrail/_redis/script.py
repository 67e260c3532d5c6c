"""The one script that does all in Redis, and how a batch of operations becomes one call of it."""

import json
import secrets
from collections.abc import Callable, Sequence
from functools import cache
from hashlib import blake2b, sha1
from pathlib import Path
from typing import Any, Generic, TypeVar

T = TypeVar("T")
# A kind of key and a client, which is hashed with the secret. Or else a key's whole name.
Key = tuple[str, bytes] | str

_LAYOUT = "v1"  # in every key, so that servers of another layout never misread them
_HASH_SIZE = 16
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Operation(Generic[T]):
    """One call of a function in the script. `read` turns the reply into the result."""

    __slots__ = ("call", "keys", "_read", "result", "error", "is_done", "on_done", "queued_at")

    def __init__(
        self, call: list[object], keys: Sequence[Key], read: Callable[[Any], T] = lambda r: r
    ) -> None:
        """`call` is "PART.FUNCTION", and the arguments."""
        self.call, self.keys, self._read = call, keys, read
        self.result: T | None = None
        self.error: str | None = None
        self.is_done = False
        self.on_done: list[Callable[[], object]] = []
        self.queued_at = 0

    def finish(self, reply: object = None, error: str | None = None) -> None:
        try:
            self.result, self.error = None if error else self._read(reply), error
        except (OSError, TypeError, ValueError) as problem:
            self.error = str(problem)
        self.is_done = True
        while self.on_done:
            self.on_done.pop(0)()


class Script:
    """Clients are hashed with the user's secret.

    Without one, each worker proposes a random secret, and adopts the one that Redis already holds.
    So the servers agree, and agree again after a flush.
    """

    def __init__(self, name: str, secret: str | None) -> None:
        # A cluster keeps keys with the same {tag} on one node, as a script needs them.
        self.prefix = f"guardrail:{{{name}}}:{_LAYOUT}:"
        self.use_secret(secret or secrets.token_hex(32), is_own=bool(secret))

    def command(self, batch: Sequence[Operation[Any]], with_source: bool) -> list[bytes]:
        """Returns the words of the command that runs the batch."""
        prefix, (proposal, hasher) = self.prefix, self._secret
        keys, has_clients = [f"{prefix}secret"], False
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
        return [each.encode() for each in (*script, str(len(keys)), *keys, secret, calls)]

    def replies(self, text: bytes) -> list[tuple[bool, Any]] | None:
        """Returns whether each operation ran, with its reply. None if the batch must go again."""
        reply = json.loads(text.decode())
        if isinstance(reply, str):
            self.use_secret(reply, is_own=False)
            return None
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
