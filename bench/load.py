"""Requests made of the recorded AutoGen and OpenInference runs, each run under fresh ids."""

import itertools
import random
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from http.client import HTTPConnection

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Span, Status

from loopwatch_collector.model import span as model
from loopwatch_collector.otlp.files import read_file
from tests.support.servers import ROOT

RECORDINGS = ROOT / "tests/data/recordings/autogen-openinference"
BATCH = 512
ONE_LOOP_IN = 100


def protobuf_field(number: int, data: bytes) -> bytes:
    """A length-delimited field."""
    length, size = bytearray(), len(data)
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + data


def _pairs(attributes: dict[str, str | int]) -> list[KeyValue]:
    values = {
        key: AnyValue(int_value=v) if isinstance(v, int) else AnyValue(string_value=str(v))
        for key, v in attributes.items()
    }
    return [KeyValue(key=key, value=value) for key, value in values.items()]


def _encoded(span: model.Span) -> bytes:
    """As one entry of a scope's spans."""
    message = Span(
        trace_id=bytes.fromhex(span.trace_id),
        span_id=bytes.fromhex(span.span_id),
        parent_span_id=bytes.fromhex(span.parent_id),
        name=span.name,
        start_time_unix_nano=span.start,
        end_time_unix_nano=span.end,
        attributes=_pairs(span.attributes),
        status=Status(code=span.status),
    )
    return ScopeSpans(spans=[message]).SerializeToString()


def request_of(spans: Sequence[model.Span]) -> bytes:
    """For spans of one resource."""
    resource = Resource(attributes=_pairs(spans[0].resource)).SerializeToString()
    return protobuf_field(1, protobuf_field(1, resource) + protobuf_field(2, b"".join(map(_encoded, spans))))


class Recording:
    """A recorded run that can be sent again under fresh ids."""

    def __init__(self, name: str) -> None:
        spans = sorted(read_file(RECORDINGS / f"{name}.json"), key=lambda span: span.end)
        self.resource = protobuf_field(
            1, Resource(attributes=_pairs(spans[0].resource | {"service.name": "bench"})).SerializeToString()
        )
        self.start, encoded = spans[0].start, list(map(_encoded, spans))
        self._binary = {bytes.fromhex(hex_id) for span in spans for hex_id in (span.trace_id, span.span_id)}
        self._text = set(re.findall(rb"(?:call_|chatcmpl-)([0-9a-f]{24})", b"".join(encoded)))
        ids = re.compile(b"(" + b"|".join(map(re.escape, self._binary | self._text)) + b")")
        self._pieces = [ids.split(span) for span in encoded]

    def again(self, chance: random.Random) -> list[bytes]:
        fresh = {old: chance.randbytes(len(old)) for old in self._binary}
        fresh |= {old: chance.randbytes(12).hex().encode() for old in self._text}
        for pieces in (copies := [list(pieces) for pieces in self._pieces]):
            pieces[1::2] = [fresh[old] for old in pieces[1::2]]
        return [b"".join(pieces) for pieces in copies]


class Load:
    """An endless stream of whole runs, of which one in a hundred loops."""

    def __init__(self, seed: int) -> None:
        self._chance = random.Random(seed)
        self._healthy, self._loop = Recording("healthy"), Recording("loop")
        self.recorded_at = self._healthy.start
        self.spans = self.loops = self._runs = 0

    def requests(self, spans: int, batch: int = BATCH) -> Iterator[bytes]:
        """Whole runs, so a few more spans than asked for."""
        stream = self._spans(self.spans + spans)
        while some := list(itertools.islice(stream, batch)):
            yield protobuf_field(1, self._healthy.resource + protobuf_field(2, b"".join(some)))

    def _spans(self, until: int) -> Iterator[bytes]:
        while self.spans < until:
            self._runs += 1
            loops = self._runs % ONE_LOOP_IN == 0
            run = (self._loop if loops else self._healthy).again(self._chance)
            self.spans, self.loops = self.spans + len(run), self.loops + loops
            yield from run


def _post(connection: HTTPConnection, body: bytes) -> int:
    connection.request("POST", "/v1/traces", body, {"Content-Type": "application/x-protobuf"})
    with connection.getresponse() as response:
        response.read()
        return response.status


def post_all(url: str, requests: Iterable[bytes], senders: int = 16) -> None:
    """As exporters do: each waits for its answer, and tries again after a 503."""
    remaining, lock = iter(requests), threading.Lock()

    def send() -> None:
        # The plainest client, since it shares the cores with the server.
        with closing(HTTPConnection(url.removeprefix("http://"), timeout=120)) as connection:
            while True:
                with lock:
                    body = next(remaining, None)
                if body is None:
                    return
                while (status := _post(connection, body)) == 503:
                    time.sleep(1)
                assert status == 200, status

    threads = [threading.Thread(target=send) for _ in range(senders)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def paced(requests: Iterable[bytes], spans_a_second: int, batch: int, stop: threading.Event) -> Iterator[bytes]:
    began = time.monotonic()
    for index, body in enumerate(requests):
        if stop.wait(began + index * batch / spans_a_second - time.monotonic()):
            return
        yield body
