"""A server-sent events parser, shared by the backends and the client."""

from sseclient import SSEClient

from serving.errors import BackendUnavailable

_MAX_EVENT_BYTES = 2**24
_EVENT_DELIMITERS = (b"\n\n", b"\n\r\n", b"\r\r")
_LOSSLESS_ENCODING = "latin-1"  # decoding as UTF-8 would silently replace invalid bytes


class SseParser:
    """Buffers incomplete events, which `SSEClient` cannot parse incrementally."""

    def __init__(self, sender: str, max_event_bytes: int = _MAX_EVENT_BYTES) -> None:
        self._sender = sender
        self._max_bytes = max_event_bytes
        self._buffer = b""

    def parse_events(self, received: bytes) -> list[tuple[str, bytes]]:
        """Return `(name, data)` for each event that `received` completes."""
        complete, self._buffer = self._buffer + received, b""
        if not complete.endswith(_EVENT_DELIMITERS):
            end = max((complete.rfind(each) + len(each) for each in _EVENT_DELIMITERS if each in complete), default=0)
            complete, self._buffer = complete[:end], complete[end:]
            if len(self._buffer) > self._max_bytes:
                raise BackendUnavailable(f"{self._sender} sent an unterminated event over {self._max_bytes} bytes")
        events = SSEClient([complete], _LOSSLESS_ENCODING).events()
        return [(event.event, event.data.encode(_LOSSLESS_ENCODING)) for event in events]
