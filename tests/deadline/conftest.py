from tests.outbound.conftest import _no_proxies, _no_server_in_this_process, anyio_backend

__all__ = ["_no_proxies", "_no_server_in_this_process", "anyio_backend"]
