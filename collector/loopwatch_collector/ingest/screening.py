"""Keeps late spans of what was erased out of the store."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from loopwatch_collector.store.erasures import ErasedDigests, ErasureCommand, ErasureLog, ServiceSpans, spans_by_service
from loopwatch_collector.store.rows import EncodedSpans


@dataclass(frozen=True)
class ScreenedRequest:
    """The rows of one request that may be stored, and how many spans were refused or lost their content."""

    rows: Sequence[EncodedSpans]
    refused: int = 0
    without_content: int = 0


class ErasureScreen:
    """Checks incoming spans against the stored erasures."""

    def __init__(self, log: ErasureLog) -> None:
        self._log, self._erased = log, log.follow()

    def screen(self, requests: Sequence[EncodedSpans], now: float) -> list[ScreenedRequest]:
        self._erased.refresh()
        if not self._erased:
            return [ScreenedRequest([request]) for request in requests]
        facts = [request.read_facts() for request in requests]
        refused, withheld = self._classify(spans_by_service(span for some in facts for span in some), now)
        if not refused and not withheld:
            return [ScreenedRequest([request]) for request in requests]
        screened = []
        for request, spans in zip(requests, facts, strict=True):
            kept = [index for index, span in enumerate(spans) if (span.trace_id, span.service) not in refused]
            whole = [index for index in kept if spans[index].trace_id not in withheld]
            bare = [index for index in kept if spans[index].trace_id in withheld]
            rows = [request.only(some, content) for some, content in ((whole, True), (bare, False)) if some]
            screened.append(ScreenedRequest(rows, len(spans) - len(kept), len(bare)))
        return screened

    def _classify(self, shares: Sequence[ServiceSpans], now: float) -> tuple[set[tuple[str, str]], set[str]]:
        """(trace, service) of the spans to refuse, and the traces that keep no content.

        The trace and the call ids of a refused span are recorded as erased too, so that any server can refuse the
        rest of its run.
        """
        erased = self._erased
        found: dict[ErasureCommand, ErasedDigests] = defaultdict(ErasedDigests)

        def record(subject: ErasureCommand, marks: ErasedDigests) -> None:
            if new := erased.unknown(marks):
                found[subject].update(new)
                erased.learn(subject, new)

        refused: set[tuple[str, str]] = set()
        kept = sorted(shares, key=lambda share: share.start)
        while True:
            rest = []
            for share in kept:
                if subject := erased.refusing(share, now):
                    record(subject, share.marks(whole_trace=subject.kind != "service"))
                    refused.add((share.trace_id, share.service))
                else:
                    rest.append(share)
            if len(rest) == len(kept):
                break
            kept = rest
        withheld = set()
        for share in kept:
            if subject := erased.withholding(share):
                record(subject, ErasedDigests(later_turns={share.trace}))
                withheld.add(share.trace_id)
        try:
            for subject, marks in found.items():
                self._log.add(subject, marks, now)
        except BaseException:
            erased.forget()  # or the digests would count as recorded when the sender tries again
            raise
        return refused, withheld
