"""nginx on loopback, in front of a server on a Unix socket."""

import contextlib
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.servers import free_port
from tests.support.tools import require_tool
from tests.support.waiting import eventually

_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    client_max_body_size 0;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    uwsgi_temp_path tmp; scgi_temp_path tmp;
    server {{
        listen 127.0.0.1:{port};
        location / {{
            {stamp}
            proxy_pass http://unix:{socket_path};
        }}
    }}
}}
"""


@contextlib.contextmanager
def nginx_before(socket_path, stamps=True):
    stamp = 'proxy_set_header X-Request-Start "t=${msec}";' if stamps else ""
    port = free_port()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(
            _CONFIG.format(port=port, socket_path=socket_path, stamp=stamp)
        )
        process = subprocess.Popen(
            [require_tool("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "log"]
        )
        try:
            eventually(is_listening)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()
