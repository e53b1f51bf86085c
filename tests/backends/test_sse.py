import pytest

from serving.backends.sse import SseParser
from serving.errors import BackendUnavailable

STREAM = ": ping\n\nevent: partial\ndata: 海\u2028\x85\n\ndata:a\ndata: b\n\n".encode()


@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("chunk_size", [1, 2, 7, 1000])
def test_parsing_is_independent_of_chunk_boundaries(line_ending, chunk_size):
    stream, parser = STREAM.replace(b"\n", line_ending), SseParser("server")
    events = [
        event
        for offset in range(0, len(stream), chunk_size)
        for event in parser.parse_events(stream[offset : offset + chunk_size])
    ]
    assert events == [("partial", "海\u2028\x85".encode()), ("message", b"a\nb")]


def test_invalid_utf8_is_preserved():
    assert SseParser("server").parse_events(b"data: \xff\n\n") == [("message", b"\xff")]


def test_oversized_unterminated_event_is_rejected():
    with pytest.raises(BackendUnavailable, match="unterminated event over 100 bytes"):
        SseParser("server", max_event_bytes=100).parse_events(b"data: " + b"a" * 100)
