"""Rate limits. A request's `Spending` has a `Claim` on each `BoundRate` that applies to it.

settings.py    `RateLimit`
rates.py       binds each of its rates to an algorithm and a table
claims.py      what a request claims: its keys, plan and cost
spending.py    spending from all of those or none, by algorithms.py and calendar.py
in_redis.py    the same in Redis, by rates.lua
gate.py        the gate that spends; lookups.py has those that read and reset
feature.py     makes the gates
"""
