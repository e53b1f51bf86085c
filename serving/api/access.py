"""API key authentication, and CSRF and DNS rebinding protection for a local server."""

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable, Mapping

from serving.api import playground
from serving.errors import Forbidden, Unauthorized, UnsupportedMediaType

PUBLIC_PATHS = playground.PATHS | {"/healthz", "/readyz"}  # health probes send no API key


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class AccessControl:
    def __init__(self, keys: Iterable[str] = (), *, local: bool = True) -> None:
        """`local` is true if the server listens only on a loopback address."""
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]
        self._loopback_only = local

    def authorize_request(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> str:
        """Return the request's tenant, or raise if its host, origin, API key or content type is rejected."""
        self._check_host_and_origin(headers)
        tenant = self._authenticate_tenant(headers) if self._digests and path not in PUBLIC_PATHS else ""
        # A browser sends a cross-origin form or text POST without a CORS preflight, but not a JSON one.
        if method == "POST" and headers.get(b"content-type", b"").split(b";")[0].strip().lower() != b"application/json":
            raise UnsupportedMediaType("a POST request requires the header Content-Type: application/json")
        return tenant

    def _check_host_and_origin(self, headers: Mapping[bytes, bytes]) -> None:
        host = headers.get(b"host", b"localhost").decode("latin-1").lower()
        # Block DNS rebinding. With API keys the attack gains nothing, and a proxy may send any Host header.
        if self._loopback_only and not self._digests:
            hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
            if not is_loopback(hostname):
                raise Forbidden(f"Host {hostname!r} is not allowed: without API keys, only localhost is accepted")
        origin = headers.get(b"origin")
        if origin is not None and origin.decode("latin-1").lower().partition("://")[2] != host:
            raise Forbidden(f"cross-origin request rejected: the Origin header does not match Host {host!r}")

    def _authenticate_tenant(self, headers: Mapping[bytes, bytes]) -> str:
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        for key in (bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")):
            digest = hashlib.sha256(key.strip()).digest()  # fixed-length digests do not leak the key's length
            matches = [hmac.compare_digest(digest, known_digest) for known_digest in self._digests]
            if key and any(matches):
                return f"key-{matches.index(True) + 1}"
        raise Unauthorized("missing or invalid API key: send the header Authorization: Bearer KEY, or x-api-key")
