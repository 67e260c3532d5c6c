"""Rate limits: the two algorithms, their buckets, and checking a request against several."""
