"""Isolation: a route that has turned slow must not take what the other routes need.

    usage.py     how long each route holds a thread, or waits for its response
    servers.py   how many threads, greenlets or workers a server has
    pools.py     who holds them now
    reserve.py   the last of them, which a route whose requests do not end must wait for
    blame.py     which route is charged when another's clients are harmed
    cap.py       that route's cap, which falls and rises with the others' waits

`isolator.py` puts them together for one worker, and `gate.py` puts that in a request's way.
A database's pool is asked later, at each checkout: see `connections.py` and `checkouts.py`.
"""
