"""The circuit breaker: its state machine, its window of calls, and the calls that hang."""
