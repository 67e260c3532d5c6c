"""Rate-limit accounts in Redis: one script, and one round trip, for a request.

Keys are hashed with the user's secret. Without one, each worker proposes a random secret, and
adopts the one that Redis already holds. So the hosts agree, and agree again after a flush.
"""

import json
import secrets
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from guardrail._config.settings import Settings
from guardrail._policies.rate_limit.check import Charge, Standing
from guardrail.cluster._connection import Link

_KEY_SIZE = 16
_TRIES_TO_AGREE = 3


class Receipt(NamedTuple):
    charges: Sequence[Charge]
    spent_at: float


class RedisRates:
    def __init__(self, link: Link, settings: Settings) -> None:
        self._link, self._clock = link, settings.clock
        self._own_secret = settings.secret
        self._agreed_secret = "" if settings.secret else secrets.token_hex(32)

    def charge(self, charges: Sequence[Charge], may_wait: bool) -> tuple[Standing, Receipt]:
        admitted, wait, place, remaining, reset_in, now = self._run(charges, may_wait, "")
        limit = charges[place - 1].limit
        standing: Standing = float(wait), None, limit.figures(max(0, remaining), float(reset_in))
        return standing if admitted else limit.refuses(float(wait)), Receipt(charges, float(now))

    def refund(self, receipt: Receipt) -> None:
        self._run(receipt.charges, False, receipt.spent_at)

    def _run(self, charges: Sequence[Charge], may_wait: bool, spent_at: float | str) -> Any:
        described = json.dumps([_describe(charge, may_wait) for charge in charges])
        for _ in range(_TRIES_TO_AGREE):
            agreed = self._agreed_secret
            keys = ["secret", *_keys(self._own_secret or agreed, charges)]
            now = self._clock() if self._clock else ""
            reply = self._link.run("rates", keys, agreed, now, spent_at, described)
            if len(reply) != 1:
                return reply
            self._agreed_secret = reply[0] if isinstance(reply[0], str) else reply[0].decode()
        raise OSError("the secret in Redis keeps changing")


def _describe(charge: Charge, may_wait: bool) -> dict[str, object]:
    meter = charge.limit.meter
    return {"terms": meter.terms, "max_wait": meter.max_wait * may_wait, "cost": charge.cost}


def _keys(secret: str, charges: Sequence[Charge]) -> list[str]:
    key = blake2b(secret.encode(errors="backslashreplace")).digest()  # it may be of any length
    names = (f"{charge.limit.name}\0".encode() + charge.who for charge in charges)
    return [f"rate:{blake2b(name, key=key, digest_size=_KEY_SIZE).hexdigest()}" for name in names]
