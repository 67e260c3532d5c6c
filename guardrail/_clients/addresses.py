"""Who a request's client is, behind proxies that are trusted and those that are not."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from hashlib import blake2b
from ipaddress import ip_address, ip_network
from socket import AF_INET, AF_INET6, inet_pton

from guardrail._config.counted import Proxy
from guardrail._core.request import Request

# IPv4 addresses as a dual-stack socket and a NAT64 gateway show them: they are not one /64.
_IPV4_INSIDE = (bytes(10) + b"\xff\xff", b"\x00\x64\xff\x9b" + bytes(8))
_MOST_HOPS = 16
_FROM_RIGHT = slice(None, -_MOST_HOPS - 1, -1)
_UNKNOWN = b"?"
A_PROXY = "proxy"  # a peer whose address the server has replaced, and so has trusted
_PRIVATE = (
    "127.0.0.0/8",
    "10.0.0.0/8",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "100.64.0.0/10",
    "::1",
    "fc00::/7",
)
_RECENT_PEERS = 1024  # a connection brings many requests
_WAITRESS = "waitress.client_disconnected"  # a method of the connection, which has the request
_WARN_AFTER = 5
_WATCH_FOR = 1000  # requests


def packed(text: str | None) -> bytes | None:
    """Returns 4 or 16 bytes for an address, which may have a port, brackets, quotes or a zone."""
    if not text:
        return None
    try:
        if ":" not in text:
            # Most names are no address, and an exception would be a slow way to learn that.
            return inet_pton(AF_INET, text.strip(' \t"')) if text.count(".") == 3 else None
        text = text.strip(' \t"')
        if text.count(":") == 1:
            return inet_pton(AF_INET, text.partition(":")[0])
        address = inet_pton(AF_INET6, text.lstrip("[").partition("]")[0].partition("%")[0])
    except (OSError, ValueError):
        return None
    return address[12:] if address.startswith(_IPV4_INSIDE) else address


def key_of_address(address: bytes) -> bytes:
    """Returns an IPv4 address, or the /64 of an IPv6 one, since one household has all of that."""
    return address[:8]


@lru_cache(maxsize=_RECENT_PEERS)
def _key_of_peer(peer: str | None) -> bytes:
    # A test client's name is no address, but still tells one client from another.
    address = packed(peer)
    return key_of_address(address) if address else _UNKNOWN + (peer or "").encode(errors="replace")


class Networks:
    """A set of networks. It holds None, the peer of a Unix socket, if it was given "unix"."""

    def __init__(self, proxies: Sequence[Proxy]) -> None:
        self._unix = "unix" in proxies
        self._networks: dict[int, list[tuple[int, int]]] = {4: [], 16: []}
        for network in proxies:
            if network != "unix" and (first := packed(str(network.network_address))):
                mask = network.netmask.packed[-len(first) :]
                self._networks[len(first)].append((int.from_bytes(mask), int.from_bytes(first)))

    def __contains__(self, address: bytes | None) -> bool:
        if address is None:
            return self._unix
        number = int.from_bytes(address)
        for mask, first in self._networks[len(address)]:  # noqa: SIM110 - twice as fast as any()
            if number & mask == first:
                return True
        return False


class Clients:
    """Identifies clients by address, and warns of a proxy that should be trusted and is not."""

    def __init__(
        self,
        trusted_proxies: Sequence[Proxy],
        warn: Callable[[str], None],
        header: str | None = None,
    ) -> None:
        """`header` holds the address, in place of X-Forwarded-For."""
        self._header = header and header.lower()
        self._trusted = Networks(trusted_proxies) if trusted_proxies else None
        self.has_proxies = bool(trusted_proxies)
        self._private = Networks(["unix", *map(ip_network, _PRIVATE)])
        self._warn = warn
        self._watching = _WATCH_FOR
        self._suspect: tuple[bytes | None, int] = None, 0

    def address_as_text(self, request: Request) -> str | None:
        address, peer = self.address(request)
        return str(ip_address(address)) if address else peer or None

    def identify(self, request: Request, is_for_a_limit: bool = True) -> bytes:
        """Returns the key that tells a request's client from others."""
        if not self._trusted and not (is_for_a_limit and self._watching):
            return _key_of_peer(request.peer())
        address, peer = self.address(request, is_for_a_limit)
        return key_of_address(address) if address else _key_of_peer(peer)

    def address(
        self, request: Request, is_for_a_limit: bool = True
    ) -> tuple[bytes | None, str | None]:
        """Returns the client's address, and the peer's as text."""
        peer = request.peer()
        forwarded = self._trusted and self._forwarded_header(request)
        if forwarded and peer and peer in forwarded:  # the server may have believed the header
            peer = request.connected_peer()
        address = packed(peer)
        if self._trusted and (peer == A_PROXY or address in self._trusted):
            if self._header:  # the proxy's value comes last
                address = packed((request.header(self._header) or "").rpartition(",")[2]) or address
            else:
                address = self._forwarded_for(forwarded or "", self._trusted) or address
        elif self._watching > 0 and is_for_a_limit:
            self._watch_for_a_proxy(request, address)
        return address, peer

    def _forwarded_header(self, request: Request) -> str | None:
        """Returns X-Forwarded-For. By default waitress takes it out of the environ."""
        if (found := request.header("x-forwarded-for")) or _WAITRESS not in (request.raw or ()):
            return found
        try:
            found = request.raw[_WAITRESS].__self__.requests[0].headers.get("X_FORWARDED_FOR")
        except (AttributeError, LookupError):
            if self.has_proxies and not self._header:
                self._warn(
                    "waitress may have removed X-Forwarded-For, so that all users share one rate "
                    "limit; start it with --no-clear-untrusted-proxy-headers"
                )
        return found

    @staticmethod
    def _forwarded_for(header: str, trusted: Networks) -> bytes | None:
        """Returns the last forwarded address that is not a proxy's. The client wrote any before.

        Only X-Forwarded-For counts. A proxy that sets one header passes a forged other one on.
        """
        client = None
        for hop in header.rsplit(",", _MOST_HOPS)[_FROM_RIGHT]:
            if (address := packed(hop)) is None:
                break
            client = address
            if address not in trusted:
                break
        return client

    def _watch_for_a_proxy(self, request: Request, peer: bytes | None) -> None:
        self._watching = max(0, self._watching - 1)
        if not (forwarded := self._forwarded_header(request)):
            return
        suspect, count = self._suspect
        already_resolved = peer is not None and peer in map(packed, forwarded[-512:].split(","))
        if already_resolved or peer not in self._private or (count and peer != suspect):
            self._watching = 0
        elif count + 1 >= _WARN_AFTER:
            self._watching = 0
            example = '"unix"' if peer is None else "its address"
            self._warn(
                "forwarded requests all come from one private peer, so all users share one "
                f"rate limit; if that peer is your proxy, add {example} to trusted_proxies"
            )
        self._suspect = peer, count + 1


def client_numbers(clients: Clients, secret: bytes) -> Callable[[Request], int]:
    """Returns a function from a request to a number for its client, or to 0 if it has none.

    The number is a keyed hash, so that workers agree on it and share no address.
    """

    @lru_cache(maxsize=_RECENT_PEERS)
    def hashed(key: bytes) -> int:
        return int.from_bytes(blake2b(key, key=secret, digest_size=4).digest()) or 1

    @lru_cache(maxsize=_RECENT_PEERS)
    def of_peer(peer: str | None) -> int:
        return hashed(_key_of_peer(peer))

    if not clients.has_proxies:
        return lambda request: of_peer(request.peer()) if request.has_client else 0
    return lambda request: hashed(clients.identify(request, False)) if request.has_client else 0
