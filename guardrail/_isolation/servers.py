"""The size of a WSGI server's pool. None of it is public, so each step may fail."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from guardrail._core.pools import ServerPool
from guardrail._shared.processes import gunicorn_worker

_WHOLE_WORKER = ServerPool("workers")


def pool_of(environ: Mapping[str, Any]) -> ServerPool:
    """Returns what this request holds of its server. Call it on the request's own thread."""
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        pool = _find(environ)
        return _WHOLE_WORKER if pool.unit and pool.size() == 1 else pool
    return ServerPool()


def _find(environ: Mapping[str, Any]) -> ServerPool:
    if "uwsgi.version" in environ:
        cores = int(sys.modules["uwsgi"].cores)
        if environ["wsgi.multithread"]:
            return ServerPool("threads", lambda: cores)
        return ServerPool("connections", lambda: cores, has_a_loop=True)
    if probe := environ.get("waitress.client_disconnected"):
        return ServerPool("threads", probe.__self__.server.task_dispatcher.threads.__len__)
    worker = gunicorn_worker()
    kinds, settings = {kind.__name__ for kind in type(worker).__mro__}, worker.cfg
    threads, connections = settings.threads, settings.worker_connections
    if "AsyncWorker" in kinds:
        return ServerPool("connections", lambda: connections, has_a_loop=True)
    return ServerPool("threads", lambda: threads if "ThreadWorker" in kinds else 1)
