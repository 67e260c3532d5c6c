"""Lets the command ask a running worker about a request, as only a worker has the app's routes."""

import secrets
import time
from typing import Any

from guardrail._routing.explanation import explain
from guardrail._runtime.live_rules import LiveRules
from guardrail._shared.shared_json import SharedJson
from guardrail._shared.store import Store

_AT_ONCE = 4
_PATIENCE = 5.0


def ask(store: Store, method: str, path: str) -> dict[str, Any]:
    """The explanation of a request. Raises TimeoutError if no worker answers."""
    own, questions, answers = secrets.token_hex(8), _questions(store), _answers(store)
    with store.lock:
        questions.append([own, method, path], keep=_AT_ONCE)
    give_up = time.monotonic() + _PATIENCE
    while time.monotonic() < give_up:
        if answer := dict(answers.read()[1]).get(own):
            return dict(answer)
        time.sleep(0.02)
    raise TimeoutError(f"no worker answered within {_PATIENCE:g} s")


def answer_questions(rules: LiveRules, store: Store) -> None:
    if not (rules.apps() and (questions := _questions(store)).read()[1]):
        return
    with store.lock:
        waiting = questions.read()[1]
        questions.write([])
    rules.follow_overrides()
    answers, overrides = _answers(store), rules.binder.overrides
    for question, method, path in waiting:
        # One guard may be mounted on several apps.
        policies = [app.router.rulebook.policy(method, path) for app in rules.apps()]
        policy = next((each for each in policies if each.has_handler), policies[0])
        answer = explain(policy, overrides, rules.clock())
        if path == rules.settings.metrics_path:  # the guard answers it before any rule
            answer |= {"guarded": False, "has_handler": None, "rules": [], "overrides": []}
        with store.lock:
            answers.append([question, answer], keep=_AT_ONCE)


def _questions(store: Store) -> SharedJson:
    return SharedJson(store, "questions", size=8192)


def _answers(store: Store) -> SharedJson:
    return SharedJson(store, "answers", size=131_072)
