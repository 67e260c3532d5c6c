"""Overload control, which needs no configuration: delay first, and refuse only on evidence.

    harm.py        is the queue doing harm? Until it is, nothing is refused
    shedding.py    calm or shedding: the one rule that refuses a request, for its wait
    ranking.py     who is refused first
    offset.py      the part of a wait that is no queue

    threads.py     the queue for anyio's threads, which is known
    estimate.py    any other queue inside the app, which must be estimated
    limiter.py     off, probing or on: the limit that moves such a queue into the guard

    watermark.py   `max_cpu`

`controller.py` puts them together for one worker, and `gate.py` puts that in a request's way.
`signals/` reads how long a request has waited in front of the guard.
"""
