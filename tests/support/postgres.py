"""A PostgreSQL cluster in a temporary folder, on a free loopback port."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.servers import free_port
from tests.support.tools import require_tool
from tests.support.waiting import eventually


def _programs():
    """Debian keeps them off the PATH."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return Path(found[-1] if found else require_tool("initdb")).resolve().parent


def _is_up(url):
    with contextlib.suppress(psycopg.OperationalError), psycopg.connect(url):
        return True
    return False


@contextlib.contextmanager
def postgres():
    """Yields the URL of a database with the tables `reports` and `products`."""
    programs, port = _programs(), free_port()
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        create = "-D", "data", "-U", "test", "-A", "trust", "--no-sync", "--no-locale", "-E", "UTF8"
        subprocess.run([programs / "initdb", *create], check=True, **options)
        run = "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"
        server = subprocess.Popen(
            [programs / "postgres", *run], stderr=subprocess.STDOUT, **options
        )
        try:
            url = f"postgresql://test@127.0.0.1:{port}/postgres"
            eventually(lambda: _is_up(url), seconds=60)
            with psycopg.connect(url) as connection:
                connection.execute("CREATE TABLE reports (id int); CREATE TABLE products (id int)")
            yield url
        finally:
            server.send_signal(signal.SIGQUIT)
            server.wait()


@contextlib.contextmanager
def locked(url, table):
    """Makes every query on a table wait."""
    with psycopg.connect(url) as connection:
        connection.execute(f"LOCK TABLE {table}")
        yield
