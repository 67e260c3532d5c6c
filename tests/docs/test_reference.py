"""The manual's lists of settings and fields are those of the code."""

import dataclasses
import re
from ast import literal_eval

import pytest

from guardrail import (
    Breaker,
    Cap,
    Fallback,
    RateLimit,
    ResponseCache,
    Retry,
    Rule,
    events,
    snapshot,
)
from guardrail._rules.rule import Limits
from guardrail._rules.settings import Settings
from guardrail.outbound._settings import DependencySettings, Protection
from tests.support.servers import ROOT

# Each section's model, the settings that it cannot do without, and the model that it adds to.
SECTIONS = {
    "Guard and Rule": (Limits, {}, None),
    "Rule": (Rule, {}, Limits),
    "Guard": (Settings, {}, Limits),
    "Cap": (Cap, {"limit": 1}, None),
    "RateLimit": (RateLimit, {"rate": "1/day", "window": "calendar"}, None),
    "Breaker": (Breaker, {"slow_call_duration": 1}, None),
    "Fallback": (Fallback, {}, None),
    "ResponseCache": (ResponseCache, {"per": "all"}, None),
    "Dependency": (DependencySettings, {"name": "db"}, None),
    "Retry": (Retry, {}, None),
    "protect": (Protection, {}, None),
}


@pytest.mark.parametrize("title", SECTIONS)
def test_the_reference_has_every_setting_with_its_default(title):
    model, needed, base = SECTIONS[title]
    section = (ROOT / "docs/reference.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", section, re.M))
    assert rows.keys() == {*model.setting_names()} - {*(base.setting_names() if base else ())}
    for name, field in model.model_fields.items():
        match rows.get(field.alias or name):
            case "required":
                assert field.is_required(), name
            case "none":
                assert field.default in (None, (), {}, frozenset()), name
            case str(default):
                given = model(**needed | {name: literal_eval(default.strip("`"))})
                assert getattr(given, name) == field.default, name


def test_the_manual_has_every_field_of_events_and_snapshots():
    page = (ROOT / "docs/monitoring.md").read_text()
    records = [each for module in (events, snapshot) for each in vars(module).values()]
    own = (r for r in records if dataclasses.is_dataclass(r) and r.__name__ != "Override")
    assert [
        f.name for record in own for f in dataclasses.fields(record) if f"`{f.name}`" not in page
    ] == []
