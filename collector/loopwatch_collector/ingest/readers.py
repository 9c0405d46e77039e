"""Reads requests into rows. Reading holds the GIL and is half of a span's cost, so large requests go to other
processes."""

import multiprocessing
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from typing import Literal

from msgspec.structs import replace

from loopwatch_collector.extract.dialects.common import CONTENT_OFF, label
from loopwatch_collector.extract.no_content import LOSS_NOTICE, facts_attribute, kept_resource, without_content
from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.extract.subjects import with_subjects
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.identity.jsontext import canonical_json
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.ingest.allocation import tune_for_batches
from loopwatch_collector.internal_errors import add_failures, with_failures
from loopwatch_collector.model.facts import ContentFacts, Dropped, SpanFacts
from loopwatch_collector.model.span import MAX_SPANS_IN_TRACE, NOTICE_SPAN_ID, Span
from loopwatch_collector.otlp import from_json, from_protobuf, span_list
from loopwatch_collector.otlp.batch import BadRecord, Batch
from loopwatch_collector.otlp.signals import holds_another_signal
from loopwatch_collector.otlp.wire import SAFE_TO_PARSE
from loopwatch_collector.redaction.attachments import OVERSIZED
from loopwatch_collector.redaction.masker import DEFAULT_REDACTION, Redaction, masker_for
from loopwatch_collector.redaction.spans import Redactor
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.rows import EncodedSpans, encode

Signal = Literal["traces", "logs", "imported"]
DECODERS: dict[tuple[Signal, bool], Callable[[bytes], Batch]] = {
    ("traces", False): from_protobuf.read_traces,
    ("traces", True): from_json.read_traces,
    ("logs", False): from_protobuf.read_logs,
    ("logs", True): from_json.read_logs,
    ("imported", True): span_list.read,
}
TRACE_IS_FULL = f"a trace may hold at most {MAX_SPANS_IN_TRACE:,} spans and log records"
SMALL_REQUEST = 32 * 1024  # bytes; it is read in about the time that handing it to a thread takes
WORTH_A_PROCESS = 256 * 1024  # bytes
MIN_SPANS_FOR_A_PROCESS = 50
PROCESSES = 2  # they read about as fast as the engine judges


@dataclass(frozen=True)
class DecodedRequest:
    """The rows of one request, and what was rejected from it."""

    rows: EncodedSpans
    spans_by_trace: Counter[str]
    rejected: int
    first_problem: str
    loss_notices: EncodedSpans | None


@dataclass(frozen=True)
class RequestReader:
    """Decodes a request, masks its spans and works out their facts."""

    hash_key: str | None = None
    keep_content: bool = True
    ingest_token: str | None = None
    budgeted: tuple[str, ...] = ()  # the attributes that budgets go by
    redaction: Redaction | None = DEFAULT_REDACTION

    def read(self, signal: Signal, body: bytes, is_json: bool, full_traces: Collection[str]) -> DecodedRequest:
        batch = DECODERS[signal, is_json](body)
        kept = []
        for span in batch.spans:
            if span.trace_id in full_traces:
                batch.reject(BadRecord(TRACE_IS_FULL), span.resource)
            else:
                kept.append(span)
        hasher = _hasher_for(self.hash_key)
        redactor = Redactor(hasher, masker_for(self.redaction, self.ingest_token), lambda: self.budgeted)
        if self.keep_content:
            kept = redactor.spans(kept, may_be_oversized=len(body) > OVERSIZED)
            facts = read_facts(hasher, kept)
        else:
            kept, facts = redactor.without_texts(kept)
        if self.budgeted:
            facts = [with_subjects(*pair, self.budgeted) for pair in zip(facts, kept, strict=True)]
        for index, span in enumerate(kept):
            if not self.keep_content or CONTENT_OFF in span.attributes:
                kept[index], facts[index] = _sealed(span, facts[index], Seal.shared(self.ingest_token))
        sizes = Counter([span.trace_id for span in kept])
        has_lost_spans = batch.rejected and (kept or not holds_another_signal(signal, body, is_json))
        notices = _loss_notices(batch, body) if has_lost_spans else None
        return DecodedRequest(encode(kept, facts), sizes, batch.rejected, batch.first_problem, notices)


@cache
def _hasher_for(key: str | None) -> Hasher:
    """One for a process, since it remembers recent facts."""
    return Hasher(key)


def _loss_notices(batch: Batch, body: bytes) -> EncodedSpans:
    """A span for each sender whose spans were rejected, shown as a blind spot. A resent request gives the same ids."""
    notices, now, request_digest = [], time.time_ns(), blake2b(body).digest()
    counts = Counter(map(id, batch.rejected_resources))
    for resource in {id(resource): resource for resource in batch.rejected_resources}.values():
        trace_id = blake2b(request_digest + canonical_json(resource), digest_size=16).hexdigest()
        attributes = facts_attribute(ContentFacts(dropped=Dropped(spans=counts[id(resource)])))
        notices.append(Span(trace_id, NOTICE_SPAN_ID, "", LOSS_NOTICE, now, now, attributes, kept_resource(resource)))
    return encode(notices, read_facts(Hasher(), notices))


def _sealed(span: Span, facts: SpanFacts, seal: Seal) -> tuple[Span, SpanFacts]:
    if span.is_log:  # its id is a digest of its text
        span = replace(span, span_id=seal.digest(span.span_id)[:16])
    bare = without_content(span, facts, seal)
    return bare, replace(seal.facts(facts), span_id=bare.span_id, name=label(bare.name))


def _is_worth_a_process(signal: Signal, body: bytes, is_json: bool) -> bool:
    """A few long prompts mostly repeat what this process has seen, and reading them costs less than copying them."""
    if len(body) < WORTH_A_PROCESS:
        return False
    is_countable = signal == "traces" and not is_json and len(body) <= SAFE_TO_PARSE
    return not is_countable or from_protobuf.count_spans(body) >= MIN_SPANS_FOR_A_PROCESS


class ReaderPool:
    """Reads a request in the caller's thread, or in one of the reader processes, which start when first needed."""

    def __init__(self, reader: RequestReader) -> None:
        self.reader = reader  # it goes with each request, so another can take its place at any time
        self._pool: ProcessPoolExecutor | None = None
        self._lock, self._one_at_a_time = threading.Lock(), threading.Lock()

    def read(self, signal: Signal, body: bytes, is_json: bool, full_traces: Collection[str]) -> DecodedRequest:
        if len(body) <= SMALL_REQUEST:
            return self.reader.read(signal, body, is_json, full_traces)
        if not _is_worth_a_process(signal, body, is_json):
            with self._one_at_a_time:  # threads that take turns with the GIL empty each other's CPU caches
                return self.reader.read(signal, body, is_json, full_traces)
        with self._lock:
            # Spawned, because a fork would copy chDB's threads in mid-step.
            pool = self._pool = self._pool or ProcessPoolExecutor(
                PROCESSES, multiprocessing.get_context("spawn"), _prepare_process
            )
        try:
            request, failures = pool.submit(
                with_failures, self.reader.read, signal, body, is_json, full_traces
            ).result()
        except (BrokenProcessPool, MemoryError):
            with self._lock:
                self._pool = None if self._pool is pool else self._pool
            pool.shutdown(wait=False)
            raise StoreError("a reader process ran out of memory or was killed") from None
        add_failures(failures)
        return request

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()


def _prepare_process() -> None:
    """A reader ignores the signals sent to its process group, and exits when the server does or is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    os.nice(12)  # alerts come before more spans; at 5 the engine fell seconds behind under full load
    tune_for_batches()
    threading.Thread(target=_end_with_server, daemon=True).start()


def _end_with_server() -> None:
    if server := multiprocessing.parent_process():
        server.join()
        os._exit(0)
