"""The response cache. It runs before the app's authentication, so it shares only what is safe.

settings.py   `ResponseCache`
keys.py       which requests are equal
sharing.py    which responses others may get, after RFC 9111
store.py      one rule's responses in one worker, and its requests in flight
lookup.py     one request's way: a stored response, a wait for another's, or a run of its own
gate.py       the gates; feature.py makes them
"""
