"""What the ASGI, WSGI and outbound adapters have in common."""
