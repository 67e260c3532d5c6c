"""`guardrail limit show` and `reset`: one key's counts, on a host or in Redis."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import click

from guardrail._clients.keys import keys_to_look_up
from guardrail._clients.tables import ClientTables
from guardrail._config.errors import shown, suggestion
from guardrail._config.owner import NAMED
from guardrail._durations import format_duration
from guardrail._rate_limit.algorithms import UNLIMITED
from guardrail._rate_limit.in_redis import RedisRates
from guardrail._rate_limit.meanings import SameName
from guardrail._rate_limit.rates import bind_rates
from guardrail._rate_limit.spending import Claim, Left
from guardrail._redis.connection import RedisConnection
from guardrail._redis.script import Operation
from guardrail._reporter import Reporter
from guardrail._routing.pattern import parse_pattern
from guardrail._rules.settings import Settings
from guardrail._runtime.descriptions import in_store, rule_from
from guardrail._shared.store import Store
from guardrail._shared.table import TableFull
from guardrail.cli.formatting import printable
from guardrail.cli.server_discovery import ServerError, attach_to_one
from guardrail.cli.terminal import (
    check_target,
    console,
    json_option,
    print_json,
    table,
    target_options,
    text,
)


@dataclass(frozen=True, slots=True)
class _Counts:
    """One limit or rule, and the way to its counts."""

    entry: dict[str, Any]  # its description
    tables: ClientTables
    left: Callable[[list[Claim]], list[Left]]
    reset: Callable[[list[Claim]], None]
    agree: Callable[[SameName], object] = lambda group: None  # with Redis, on the counts' names

    def checks(self, key: str) -> Iterator[tuple[str, list[Claim]]]:
        """Yields the claims of a key on each rate of each plan."""
        rule, meanings = rule_from(self.entry), [*map(tuple, self.entry.get("meanings", ()))]
        owner, limits = rule.owner, rule.limits.rate_limit
        for mode in "enforce", "shadow":
            for config, plans in bind_rates(owner, limits, mode, self.tables, None, meanings):
                keys = keys_to_look_up(config.per, key)
                for plan, rates in plans.items():
                    for rate in rates:
                        if rate.same_name and meanings:
                            self.agree(rate.same_name)
                        yield plan, [Claim(rate, each, 0) for each in keys]


@click.group()
def limit() -> None:
    """See or reset what one client, key or user has spent."""


def _command(function: Callable[..., None]) -> click.Command:
    for decorator in (
        json_option,
        click.option(
            "--secret", envvar="GUARDRAIL_SECRET", help="With --redis, the guards' secret."
        ),
        target_options,
        click.argument("key"),
        click.argument("limit_name", metavar="NAME"),
    ):
        function = decorator(function)
    return limit.command()(function)


@_command
def show(limit_name: str, key: str, as_json: bool, **where: Any) -> None:
    """Show what KEY has left. NAME is a named limit, or a rule's pattern."""
    rows: list[dict[str, Any]] = []
    with _counts_of(limit_name, **where) as counts:
        for plan, check in counts.checks(key):
            own = check[0].rate
            if own.algorithm.capacity != UNLIMITED:
                remaining, resets_in = min(counts.left(check))
                rate = {"limit": own.algorithm.capacity, "period": own.period}
                rows.append(
                    {"plan": plan or None, **rate, "remaining": remaining, "resets_in": resets_in}
                )
    if as_json:
        print_json({"name": limit_name, "key": key, "rates": rows})
        return
    rates = table("Plan", "Rate", right=("Remaining", "More in"))
    for row in rows:
        rate_text = f"{row['limit']:,} in {format_duration(row['period'])}"
        more_in = format_duration(row["resets_in"] or None)
        rates.add_row(text(str(row["plan"] or "-")), rate_text, f"{row['remaining']:,}", more_in)
    console().print(rates)


@_command
def reset(limit_name: str, key: str, as_json: bool, **where: Any) -> None:
    """Forget what KEY has spent. NAME is a named limit, or a rule's pattern."""
    with _counts_of(limit_name, **where) as counts:
        checks = [check for _, check in counts.checks(key)]
        had_spent = any(resets_in for check in checks for _, resets_in in counts.left(check))
        for check in checks:
            counts.reset(check)
    if as_json:
        print_json({"name": limit_name, "key": key, "reset": True, "had_spent": had_spent})
    elif had_spent:
        click.echo(printable(f"{key} has its whole budget of {limit_name!r} again"))
    else:
        click.echo(printable(f"{key} has spent nothing of {limit_name!r}; check its spelling"))


@contextmanager
def _counts_of(
    limit_name: str, selector: str | None, redis: str | None, name: str | None, secret: str | None
) -> Iterator[_Counts]:
    check_target(selector, redis, name)
    with ExitStack() as stack:
        try:
            if redis and name:
                connection = stack.enter_context(RedisConnection(redis, name))
                yield _in_redis(limit_name, connection, secret)
            else:
                yield _on_a_host(limit_name, stack.enter_context(attach_to_one(selector)).store)
        except OSError as error:
            raise ServerError(f"the counts cannot be reached: {error}") from None


def _in_redis(limit_name: str, connection: RedisConnection, secret: str | None) -> _Counts:
    described = connection.call(Operation[str](["fleet.descriptions"], ["limits"]))
    entry = _find(limit_name, json.loads(described or "[]"))
    if entry["secret"] and not secret:
        raise ServerError("these guards hash keys with a secret; set GUARDRAIL_SECRET to it")
    if entry["secret"] and secret:
        connection.script.use_secret(secret, is_own=True)
    rates = RedisRates()
    return _Counts(
        entry,
        _tables(Store()),
        lambda check: connection.call(rates.left(check)),
        lambda check: connection.call(rates.reset(check)),
        lambda group: connection.call(group.agree(lambda change: None)),
    )


def _on_a_host(limit_name: str, store: Store) -> _Counts:
    entry = _find(limit_name, in_store(store).read()[1])
    if entry["redis"]:
        raise ServerError("this server counts in Redis; add --redis URL and --name GUARD")

    def left(check: list[Claim]) -> list[Left]:
        while True:
            try:
                with store.lock:
                    return [claim.left(time.monotonic()) for claim in check]
            except TableFull as full:
                full.grow()

    def reset(check: list[Claim]) -> None:
        with store.lock:
            for claim in check:
                claim.reset()

    return _Counts(entry, _tables(store), left, reset)


def _tables(store: Store) -> ClientTables:
    return ClientTables(store, time.monotonic, Reporter(), Settings().rate_table_size)


def _find(name: str, described: list[dict[str, Any]]) -> dict[str, Any]:
    keys = [NAMED + name, name]
    with suppress(ValueError):
        keys.append(parse_pattern(name).key)
    if found := next(
        (each for key in keys for each in described if key in (each["key"], each["name"])), None
    ):
        return found
    names = [each["name"].removeprefix(NAMED) for each in described]
    hint = suggestion(name, names) if names else "no running server has any"
    raise ServerError(f"there is no rate limit {shown(name)}; {hint}")
