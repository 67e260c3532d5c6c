"""Who a request comes from: its address, its key under a limit, and its connection."""
