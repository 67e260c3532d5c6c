"""What a WSGI server shows of its own queue. None of it is public, so each step may fail."""

import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from guardrail._introspection import calling_instance


class ServerCounts(NamedTuple):
    """Functions that read a worker's own counts, where it keeps them. `started` needs a request."""

    started: Callable[[], int] | None = None  # requests, including those that no guard sees
    queued: Callable[[], int] | None = None  # accepted, and waiting for a thread or a greenlet


def counts_of(environ: Mapping[str, Any]) -> ServerCounts | None:
    """None for a server that may have a queue which cannot be read, such as granian."""
    with suppress(AttributeError, KeyError, TypeError):
        counts = _find(environ)
        for read in filter(None, counts or ()):
            read()
        return counts
    return None


def _find(environ: Mapping[str, Any]) -> ServerCounts | None:
    if "uwsgi.version" in environ:  # it accepts only when a thread is free, unless it is async
        is_async = "uwsgi.core" in environ and not environ["wsgi.multithread"]
        return None if is_async else ServerCounts(partial(_uwsgi_requests, {}))
    if probe := environ.get("waitress.client_disconnected"):
        return ServerCounts(queued=probe.__self__.server.task_dispatcher.queue.__len__)
    worker = calling_instance(sys.modules["gunicorn.workers.base"].Worker)
    kinds = {kind.__name__ for kind in type(worker).__mro__}
    if "SyncWorker" in kinds:
        return ServerCounts(lambda: worker.nr)
    if "ThreadWorker" in kinds:
        return ServerCounts(lambda: worker.nr, worker.tpool._work_queue.qsize)
    if "GeventWorker" in kinds:
        loop = sys.modules["gevent"].get_hub().loop
        return ServerCounts(lambda: worker.nr, lambda: _unstarted_handlers(loop))
    return None


def _uwsgi_requests(by_thread: dict[int, int]) -> int:
    """uWSGI tells each thread only its own count."""
    by_thread[threading.get_ident()] = sys.modules["uwsgi"].request_id()
    return sum(by_thread.values())


def _unstarted_handlers(loop: Any) -> int:
    """gevent accepts up to 100 connections at once, and their greenlets start in turn."""
    handler = sys.modules["gevent.baseserver"]._handle_and_close_when_done
    greenlets = (getattr(each.callback, "__self__", None) for each in loop._callbacks)
    return sum(getattr(each, "_run", None) is handler for each in greenlets)
