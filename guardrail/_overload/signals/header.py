"""A proxy's stamp of when it received the request."""

import re

from guardrail._core.request import QueueWait

_STAMP = re.compile(r"(?:t=)?([0-9]{10}|[0-9]{13}|[0-9]{16}|[0-9]{19})(\.[0-9]{1,9})?")
_OLDEST = 3600.0  # no proxy waits so long: the stamp is nonsense
_ROUNDING = 0.002


def wait_from_stamp(stamp: str, unix_time: float) -> QueueWait | None:
    """Reads seconds (nginx), milliseconds (Heroku), microseconds (Apache) and nanoseconds.

    None if it is malformed or in the future.
    """
    # A proxy that appends puts its own value after any that the client sent.
    if not (found := _STAMP.fullmatch(stamp[-64:].rpartition(",")[2].strip())):
        return None
    age = unix_time - float(found[1] + (found[2] or "")) / 10 ** (len(found[1]) - 10)
    return QueueWait(max(0.0, age), trusted=False) if -_ROUNDING <= age <= _OLDEST else None
