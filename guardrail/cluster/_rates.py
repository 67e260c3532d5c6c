"""Rate-limit buckets in Redis: one script, and one round trip, for a request.

Keys are hashed with the user's secret. Without one, each worker proposes a random secret, and
adopts the one that Redis already holds. So the hosts agree, and agree again after a flush.
"""

import json
import secrets
from hashlib import blake2b
from typing import Any, NamedTuple

from guardrail._config.settings import Settings
from guardrail._policies.rate_limit.check import Claim, Left, RateCheck, RateDecision
from guardrail.cluster._connection import RedisConnection

_KEY_SIZE = 16
_TRIES_TO_AGREE = 3


class Receipt(NamedTuple):
    """What a refund needs: what was spent, and when by Redis's clock."""

    check: RateCheck
    spent_at: float


class RedisRates:
    """Spends and refunds through rates.lua. Its methods block, and raise OSError."""

    def __init__(self, connection: RedisConnection, settings: Settings) -> None:
        self._connection, self._clock = connection, settings.clock
        self._own_secret = settings.secret
        self._agreed_secret = "" if settings.secret else secrets.token_hex(32)

    def spend(
        self, check: RateCheck, may_wait: bool, is_charge: bool = False
    ) -> tuple[RateDecision, Receipt | None]:
        reply = self._run(check, "charge" if is_charge else "spend", may_wait)
        allowed, delay, number, remaining, resets_in, now = reply
        limit = check.claims[number - 1].limit
        if not allowed:
            return RateDecision(False, limit, 0, float(resets_in)), None
        decision = RateDecision(True, limit, max(0, remaining), float(resets_in), float(delay))
        return decision, Receipt(check, float(now))

    def refund(self, receipt: Receipt) -> None:
        self._run(receipt.check, "spend", spent_at=receipt.spent_at)

    def left(self, check: RateCheck) -> list[Left]:
        reply = self._run(check, "left")
        return list(zip(reply[::2], map(float, reply[1::2]), strict=True))

    def reset(self, check: RateCheck) -> None:
        self._run(check, "reset")

    def _run(
        self, check: RateCheck, action: str, may_wait: bool = False, spent_at: float | str = ""
    ) -> Any:
        described = json.dumps([_describe(claim, may_wait) for claim in check.claims])
        for _ in range(_TRIES_TO_AGREE):
            agreed = self._agreed_secret
            keys = ["secret", *_keys(self._own_secret or agreed, check)]
            now = self._clock() if self._clock else ""
            reply = self._connection.run("rates", keys, agreed, now, spent_at, described, action)
            if len(reply) != 1:
                return reply
            self._agreed_secret = reply[0] if isinstance(reply[0], str) else reply[0].decode()
        raise OSError("the secret in Redis keeps changing")


def _describe(claim: Claim, may_wait: bool) -> dict[str, object]:
    algorithm = claim.limit.algorithm
    return {"terms": algorithm.terms, "max_wait": algorithm.max_wait * may_wait, "cost": claim.cost}


def _keys(secret: str, check: RateCheck) -> list[str]:
    key = blake2b(secret.encode(errors="backslashreplace")).digest()  # it may be of any length
    names = (f"{claim.limit.name}\0".encode() + claim.client for claim in check.claims)
    return [f"rate:{blake2b(name, key=key, digest_size=_KEY_SIZE).hexdigest()}" for name in names]
