"""The last good rules file of a running server, for a worker that starts while it is broken.

Otherwise that worker could not boot, and gunicorn would take that as the end of the whole server.
The copy belongs to one run of one supervisor, so a server that is starting never gets one.
"""

import hashlib
import os
from contextlib import closing, suppress
from pathlib import Path

from guardrail._shared.processes import started_at, supervisor


def keep_rules(path: Path, content: bytes) -> bool:
    """Stores the copy. Returns False if it should be tried again."""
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
            with open(folder.open("next", os.O_CREAT | os.O_TRUNC), "wb") as file:
                file.write(content)
            folder.rename("next", "rules")
        return True
    return False


def kept_rules(path: Path) -> bytes | None:
    """The copy, if this run of the server has stored one."""
    if supervisor():
        with suppress(OSError, ImportError):
            from guardrail._shared.folder import Folder

            with (
                closing(Folder(_folder_name(path))) as folder,
                open(folder.open("rules"), "rb") as file,
            ):
                return file.read()
    return None


def _folder_name(path: Path) -> str:
    owner = ascii((supervisor(), started_at(supervisor()), str(path))).encode()
    return f"rules-{hashlib.blake2b(owner, digest_size=16).hexdigest()}"
