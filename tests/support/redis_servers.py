"""Real Redis servers on free loopback ports, that stop with the test."""

import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from uuid import uuid4

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.servers import free_port
from tests.support.tools import require_tool
from tests.support.waiting import eventually

# Tests of exact counts must not have a busy machine taken for a slow Redis.
PATIENT = "socket_timeout=20&socket_connect_timeout=20"
_SLOTS = 16384
_QUICK_SYNC = "--repl-diskless-sync-delay", "0"


def new_name():
    return f"shop-{uuid4().hex[:12]}"


class RedisServer:
    def __init__(self, *options, password=None, config=()):
        self._command = [require_tool("redis-server"), *config, "--bind", "127.0.0.1"]
        self._command += options if config else ["--save", "", *_QUICK_SYNC, *options]
        self._command += ["--requirepass", password] if password else []
        self.port = free_port()
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 0)
        )
        self.bare_url = f"redis://127.0.0.1:{self.port}"
        self.url = f"{self.bare_url}?{PATIENT}"

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self.start()
        return self

    def __exit__(self, *details):
        self.stop()
        self._folder.cleanup()

    def start(self):
        command = [*self._command, "--port", str(self.port)]
        self._process = subprocess.Popen(command, cwd=self._folder.name, stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def stop(self):
        self.client.close()
        self._process.kill()
        self._process.wait()

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def keys(self, name, kind=""):
        return self.client.keys(f"guardrail:{{{name}}}:v1:{kind}*")

    def _answers(self):
        assert self._process.poll() is None, "redis-server ended"
        with suppress(redis.ConnectionError):
            return self.client.ping()


@contextmanager
def redis_cluster(*options):
    with ExitStack() as stack:
        buses, nodes = [], []
        for number in range(3):
            buses.append(str(free_port()))
            node = cluster_node(buses[-1], *options)
            nodes.append(stack.enter_context(node))
            slots = number * _SLOTS // 3, (number + 1) * _SLOTS // 3 - 1
            node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            for other, bus in zip(nodes[:-1], buses, strict=False):
                node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, bus)
        eventually(lambda: all(map(_has_joined, nodes)), seconds=60)
        yield nodes


def cluster_node(bus, *options):
    return RedisServer("--cluster-enabled", "yes", "--cluster-port", str(bus), *options)


def _has_joined(node):
    return node.client.cluster("info")["cluster_state"] == "ok"


@contextmanager
def tls_redis(folder, *options, valid_for="IP:127.0.0.1", config=()):
    """Yields the server, its TLS port and its self-signed certificate, which a folder has once."""
    key, certificate, port = folder / "key.pem", folder / "certificate.pem", free_port()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    subject = f"-subj /CN={uuid4().hex} -addext subjectAltName={valid_for}"
    files = "-keyout", key, "-out", certificate
    command = [require_tool("openssl"), *request.split(), *subject.split(), *files]
    if not certificate.exists():
        subprocess.run(command, check=True, capture_output=True)
    options += "--tls-port", str(port), "--tls-auth-clients", "no", "--tls-key-file", key
    options += "--tls-cert-file", certificate, "--tls-ca-cert-file", certificate
    with RedisServer(*options, config=config) as server:
        yield server, port, certificate
