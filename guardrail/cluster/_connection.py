"""The connection to one Redis or a Redis Cluster, on which every operation is one script."""

import re
from collections.abc import Sequence
from functools import cache
from hashlib import sha1
from importlib.resources import files
from typing import Any
from urllib.parse import unquote, urlsplit

from guardrail._config.errors import ConfigError

_LAYOUT = "v1"  # in every key, so that hosts of another layout never misread them
_TIMEOUT = 0.25
_MOST_CONNECTIONS = 4096  # one for each thread or greenlet that is asking
_DATABASE = re.compile(r"/?[0-9]*/?")
_BAD_URL = (
    "redis: this URL cannot be used; write redis://[user:password@]host[:port][/database], "
    "with a password's special characters percent-encoded and only options that redis-py knows"
)


class RedisConnection:
    """A pool of connections, opened when first used. Do not use one on both sides of a fork."""

    def __init__(self, url: str, name: str) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise ConfigError("redis: redis-py is missing; add the redis extra") from None
        self._redis = redis
        # A cluster keeps keys with the same {tag} on one node, as a script needs them.
        self._prefix = f"guardrail:{{{name}}}:{_LAYOUT}:"
        scheme, _, rest = url.partition("://")
        self._must_be_a_cluster = scheme.endswith("+cluster")
        self._url = f"{scheme.removesuffix('+cluster')}://{rest}"
        # The URL's own options win. A retry could run a script twice.
        self._options: dict[str, Any] = {
            "socket_timeout": _TIMEOUT,
            "socket_connect_timeout": _TIMEOUT,
            "retry": Retry(NoBackoff(), 0),
            "max_connections": _MOST_CONNECTIONS,
            "protocol": 2,
        }
        try:
            self._seed = redis.Redis.from_url(self._url, **self._options)
            settings = self._seed.connection_pool.connection_kwargs
            self._seed.connection_pool.connection_class(**settings)  # it checks the options
            self.timeout = float(settings["socket_timeout"])
            is_sound = self.timeout > 0 and _is_well_formed(self._url)
        except Exception:  # its message may quote the password
            is_sound = False
        if not is_sound:
            raise ConfigError(_BAD_URL)
        if self._must_be_a_cluster and settings.get("db"):
            raise ConfigError("redis: a cluster has only database 0; leave the number out")
        self._password: str | None = settings.get("password")
        self._client: Any = None

    def run(self, script: str, keys: Sequence[str], *arguments: str | float) -> Any:
        """Runs one of this folder's .lua files. Any failure is an OSError without the password."""
        source, digest = _load(script)
        rest = len(keys), *(self._prefix + key for key in keys), *arguments
        try:
            client = self._client = self._client or self._connect()
            try:
                return client.evalsha(digest, *rest)
            except self._redis.exceptions.NoScriptError:
                return client.eval(source, *rest)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        raise OSError(problem.replace(self._password, "***") if self._password else problem)

    def close(self) -> None:
        self._seed.close()
        if self._client:
            self._client.close()

    def _connect(self) -> Any:
        """The client for this URL. Several threads may be in here at once, so it closes nothing."""
        if not self._must_be_a_cluster:
            try:
                self._seed.execute_command("CLUSTER", "KEYSLOT", self._prefix)  # type: ignore[no-untyped-call]
            except self._redis.ResponseError:
                return self._seed
        return self._redis.RedisCluster.from_url(
            self._url, require_full_coverage=False, **self._options
        )


def _is_well_formed(url: str) -> bool:
    """With a bare "/" or "#" in the password, its first part would be taken for the host."""
    parts = urlsplit(url)
    if parts.scheme == "unix":
        return bool(parts.path)
    has_database = _DATABASE.fullmatch(unquote(parts.path))
    return bool(parts.hostname and has_database and "@" not in parts.query + parts.fragment)


@cache
def _load(script: str) -> tuple[str, str]:
    source = files("guardrail.cluster").joinpath(f"{script}.lua").read_text("utf-8")
    return source, sha1(source.encode(), usedforsecurity=False).hexdigest()
