from collections import Counter

import redis


def delay_replies(monkeypatch, tenths):
    """Makes each reply take so many tenths of the time-out, in no real time."""
    looks = Counter()

    def can_read(connection, timeout=0, real=redis.Connection.can_read):
        if not timeout:  # a pool's check of an idle connection
            return real(connection, timeout)
        looks[connection] += 1
        return looks[connection] % (tenths + 1) == 0 and real(connection, 20)

    monkeypatch.setattr(redis.Connection, "can_read", can_read)
