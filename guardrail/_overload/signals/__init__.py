"""How long a request waited before the middleware saw it, and how busy the CPU is."""
