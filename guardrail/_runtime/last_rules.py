"""The latest good versions of a running server's rules file, for a worker that cannot use the file.

Otherwise that worker could not boot, and gunicorn would take that as the end of the whole server.
They belong to one run of one supervisor, so a server that is starting never gets any.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from guardrail._shared.processes import started_at, supervisor

# More than one, as a limit that only a handler asks for may be missed several changes later.
_MOST_VERSIONS = 10


def newest_first(*versions: Iterable[bytes]) -> list[bytes]:
    return [*dict.fromkeys(each for some in versions for each in some)][:_MOST_VERSIONS]


def keep_rules(path: Path, content: bytes) -> bool:
    """Stores a version as the newest. Returns False if it should be tried again."""
    if not supervisor():
        return True
    with suppress(OSError, ImportError):
        from guardrail._shared.folder import Folder  # it needs fcntl

        with (
            closing(Folder(_folder_name(path), create=True)) as folder,
            folder.locked(exclusively=True) as is_locked,
        ):
            if not is_locked:
                return False
            folder.set_supervisor(supervisor())
            versions = newest_first([content], kept_rules(path))
            with open(folder.open("next", os.O_CREAT | os.O_TRUNC), "w") as file:
                json.dump([each.decode("latin-1") for each in versions], file)
            folder.rename("next", "versions")
        return True
    return False


def kept_rules(path: Path) -> list[bytes]:
    """Returns the versions that this run of the server has stored, newest first."""
    with suppress(ValueError):
        return [each.encode("latin-1") for each in json.loads(_read(path, "versions"))]
    return []


def keep_use(path: Path, use: Sequence[str], source: str) -> None:
    """Stores that code in a source file needs something of the rules, for workers yet to run it."""
    if supervisor() and [*use] not in kept_uses(path):
        with suppress(OSError, ImportError):
            from guardrail._shared.folder import Folder

            with (
                closing(Folder(_folder_name(path), create=True)) as folder,
                open(folder.open("uses", os.O_CREAT | os.O_APPEND), "a") as file,
            ):
                folder.set_supervisor(supervisor())
                print(json.dumps([use, source, _changed_at(source)]), file=file)


def kept_uses(path: Path) -> list[list[str]]:
    """Returns those whose source is unchanged, as new code may come without a new supervisor."""
    with suppress(ValueError):
        uses = map(json.loads, _read(path, "uses").splitlines())
        return [use for use, source, changed_at in uses if _changed_at(source) == changed_at]
    return []


def _changed_at(source: str) -> int | None:
    return os.stat(source).st_mtime_ns if os.path.exists(source) else None


def _read(path: Path, name: str) -> bytes:
    if supervisor():
        with suppress(OSError, ImportError):
            from guardrail._shared.folder import Folder

            with (
                closing(Folder(_folder_name(path))) as folder,
                open(folder.open(name), "rb") as file,
            ):
                return file.read()
    return b""


def _folder_name(path: Path) -> str:
    owner = ascii((supervisor(), started_at(supervisor()), str(path))).encode()
    return f"rules-{hashlib.blake2b(owner, digest_size=16).hexdigest()}"
