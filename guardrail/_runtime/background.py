"""The one background thread of a guard in a process. It starts with the first request."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable

from guardrail._reporter import log
from guardrail._runtime.rules_file import RulesFile
from guardrail._runtime.runtime import Gate
from guardrail._runtime.sharing import Membership
from guardrail._signals.cpu import CpuMeter, ProcessMeter
from guardrail._state.processes import count_workers
from guardrail.events import Event, ReloadFailed

_TICK = 0.1
_SUMMARY_EVERY = 10.0
_MOST_IN_A_SUMMARY = 8


class Housekeeper:
    def __init__(self, gate: Gate, membership: Membership, file: RulesFile | None) -> None:
        self._gate, self._membership, self._file = gate, membership, file
        self._cpu, self._own_cpu = CpuMeter(), ProcessMeter()
        self._running_in: dict[int, threading.Thread] = {}
        self._chores: dict[Callable[[], object], float] = {
            gate.follow_overrides: _TICK / 2,
            self._reap: 0.25,
            self._tend_overload: 0.25,
            self._follow_file: 0.3,
            self._summarise_refusals: _SUMMARY_EVERY,
        }
        self._due: dict[Callable[[], object], float] = {}

    def add_chore(self, chore: Callable[[], object], every: float) -> None:
        self._chores[chore] = every

    def is_needed(self) -> bool:
        """Under a test client there is mostly nothing to look after."""
        settings = self._gate.settings
        return bool(self._membership.server or self._file or settings.max_cpu or settings.redis)

    def start(self) -> None:
        if os.getpid() in self._running_in:
            return
        thread = threading.Thread(target=_run, args=[weakref.ref(self)], name="guardrail")
        thread.daemon = True
        if self._running_in.setdefault(os.getpid(), thread) is thread:
            self._do(self._catch_up_with_file)
            try:
                thread.start()
            except RuntimeError as error:
                self._gate.reporter.once("the background thread could not start", error)

    def _tick(self) -> Callable[[float], None]:
        """Returns the way to wait for the next."""
        self._do(self._membership.check)  # first, since a file cut short must not be touched
        self._do(self._gate.ledger.dispatch)
        now = time.monotonic()
        for chore, every in list(self._chores.items()):
            if now >= self._due.setdefault(chore, now + every):
                self._due[chore] = now + every
                self._do(chore)
        return shared.wait_for_bell if (shared := self._membership.shared) else time.sleep

    def _do(self, chore: Callable[[], object]) -> None:
        try:
            chore()
        except Exception as error:
            name = getattr(chore, "__name__", type(chore).__name__)
            self._gate.reporter.once(f"a background task failed: {name}", error)

    def _reap(self) -> None:
        if shared := self._membership.shared:
            self._gate.ledger.workers = count_workers()
            if shared.reap():
                self._gate.ledger.dispatch()

    def _tend_overload(self) -> None:
        gate, ledger = self._gate, self._gate.ledger
        overload, max_cpu = ledger.overload, gate.settings.max_cpu
        cpu = self._cpu.sample(time.monotonic()) if max_cpu else 0.0
        overload.cpu = self._own_cpu.sample(time.monotonic())
        with ledger.store.thread_lock:
            if cpu is not None:
                overload.watermark.sample(cpu, max_cpu or 1.0)
            overload.rest(gate.clock())
        ledger.publish_limits()
        gate.note_overload()

    def _follow_file(self) -> None:
        if self._file:
            self._report_reload(self._file.poll(self._gate.reconfigure))
            if self._membership.server:
                self._file.keep_for_new_workers()

    def _catch_up_with_file(self) -> None:
        if self._file:
            self._report_reload(self._file.catch_up(self._gate.reconfigure))

    def _report_reload(self, event: Event | None) -> None:
        if event:
            self._gate.note_stale_rules(isinstance(event, ReloadFailed))
            self._gate.reporter.emit(event)

    def _summarise_refusals(self) -> None:
        if not (new := self._gate.ledger.new_refusals()):
            return
        parts = [f"{n} {what}" for what, n in new.most_common(_MOST_IN_A_SUMMARY)]
        more = ", and more" if len(new) > len(parts) else ""
        log(logging.WARNING, f"in the last {_SUMMARY_EVERY:g} s: {', '.join(parts)}{more}")


def _run(keeper: "weakref.ref[Housekeeper]") -> None:
    """Ends when the guard is gone."""
    while alive := keeper():
        wait = alive._tick()
        del alive
        try:
            wait(_TICK)
        except OSError:  # the store was closed meanwhile
            time.sleep(_TICK)
