"""Overload control, which needs no configuration: delay first, and refuse only on evidence.

    harm.py        is the queue doing harm? Until it is, nothing is refused
    shedding.py    the one rule that refuses: a request that has waited too long
    ranking.py     who is refused first
    offset.py      the part of a wait that is no queue

    latency.py     is a queue growing inside the app?
    limit.py       the concurrency limit that moves such a queue into the guard
    limiter.py     the requests that it holds back
    stragglers.py  the requests that do not count against it

    watermark.py   `max_cpu`

`controller.py` puts them together for one worker, and `gate.py` puts that in a request's way.
`signals/` reads how long a request has waited in front of the guard.
"""
