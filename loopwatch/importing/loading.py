"""Sends an import to a server: first all the spans, and then which traces to judge, so that each run is whole."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

from rich.progress import Progress

from loopwatch.errors import UserError
from loopwatch.importing.outcome import Outcome
from loopwatch.importing.spool import SpanBatch, Spool
from loopwatch_collector.model.span import Span
from loopwatch_collector.otlp.span_list import IMPORT_PATH

Post = Callable[[str, Any], Any]  # takes a path and a body, and gives the answer
REQUESTS_AT_ONCE = 3  # one for each of the server's reader processes, and one that is being stored


def load(spans: Iterable[Span], post: Post, progress: Progress) -> Outcome:
    outcome = Outcome(**post("/api/import", {}))  # first, so that a wrong address or token shows at once
    with closing(Spool()) as spool:
        reading = progress.add_task("Reading", total=None)
        if not (total := spool.fill(progress.track(spans, task_id=reading))):
            raise UserError("the files hold no spans, so nothing was imported")
        progress.update(reading, total=total, completed=total)
        storing, judging = (progress.add_task(step, total=total) for step in ("Storing", "Judging"))
        try:
            for sent, counts in _store(spool.span_batches(), post):
                outcome.spans.update(counts)
                progress.advance(storing, sent)
            for batch in spool.trace_batches():
                post("/api/import/judge", {"trace_ids": batch.trace_ids})
                progress.advance(judging, batch.spans)
            for batch in spool.trace_batches():  # only now, since a later trace can change an earlier one's alert
                outcome.add(post("/api/import/findings", {"trace_ids": batch.trace_ids}))
        except UserError as error:
            raise UserError(f"the import is not complete, and goes on if you run it again: {error}") from None
    return outcome


def _store(batches: Iterable[SpanBatch], post: Post) -> Iterator[tuple[int, Counter[str]]]:
    """Holds only the batches that are on their way, where `Executor.map` would read them all first."""
    waiting: deque[Future[tuple[int, Counter[str]]]] = deque()

    def send(batch: SpanBatch) -> tuple[int, Counter[str]]:
        return batch.spans, Counter(post(IMPORT_PATH, batch.body))

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        for batch in batches:
            waiting.append(threads.submit(send, batch))
            if len(waiting) == REQUESTS_AT_ONCE:
                yield waiting.popleft().result()
        yield from (sent.result() for sent in waiting)
