"""Makes spans safe to send and store. A changed span carries the original's facts, so the same alerts fire."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

from msgspec.structs import replace

from loopwatch_collector.extract.dialects.common import CONTENT_OFF, FACTS
from loopwatch_collector.extract.no_content import KEPT_ATTRIBUTES, facts_attribute, without_content
from loopwatch_collector.extract.span_facts import content_facts_of, read_facts, sent_facts
from loopwatch_collector.extract.subjects import ALIASES, INHERITED, read_subjects
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import ContentFacts, SpanFacts, Subject
from loopwatch_collector.model.span import Event, Link, Span
from loopwatch_collector.redaction.attachments import OVERSIZED, length_of, without_attachments
from loopwatch_collector.redaction.masker import ID_ATTRIBUTES, Masker

Part = TypeVar("Part", Event, Link)
F = TypeVar("F", bound=ContentFacts)


@dataclass(frozen=True)
class Redactor:
    """Masks the secrets in spans, and takes the attachments out of oversized ones."""

    hasher: Hasher
    masker: Masker | None
    budgeted: Callable[[], Sequence[str]] = tuple  # the attributes that budgets go by; asked only of a masked span

    def spans(self, spans: Iterable[Span], may_be_oversized: bool = True) -> list[Span]:
        """A span with nothing to take out is returned as the same object."""
        spans, redacted, resources = list(spans), [], {}
        if self.masker:
            self.masker.rule_out(chain.from_iterable([span.attributes.values() for span in spans]))
        for span in spans:
            try:
                if id(span.resource) not in resources:
                    resources[id(span.resource)] = (
                        self.masker.attributes(span.resource) if self.masker else span.resource
                    )
                redacted.append(self._span(span, resources[id(span.resource)], may_be_oversized))
            except Exception:
                report_internal_error("mask a span, which keeps only its facts")
                redacted.append(replace(without_content(span, content_facts_of(self.hasher, span)), name=""))
        return redacted

    def without_texts(self, spans: Sequence[Span]) -> tuple[list[Span], list[SpanFacts]]:
        """For a server that keeps no content: each span's labels, and its facts. Only those two are masked."""
        wanted = {*KEPT_ATTRIBUTES, *ID_ATTRIBUTES, *self.budgeted(), INHERITED, CONTENT_OFF, "error.type"}
        bare = self.spans(_with_only(span, wanted) for span in spans)
        originals = [replace(span, resource=masked.resource) for span, masked in zip(spans, bare, strict=True)]
        facts = read_facts(self.hasher, originals)
        if self.masker:
            facts = [self._masked_facts(*pair, self.masker) for pair in zip(facts, spans, strict=True)]
        return bare, facts

    def _span(self, original: Span, resource: dict[str, Any], may_be_oversized: bool) -> Span:
        span = original
        if may_be_oversized and length_of(_content_of(span)) > OVERSIZED:
            span = _mapped(span, without_attachments, without_attachments)
        if self.masker:
            span = _mapped(span, self.masker.attributes, self.masker.free_value)
        if span is not original or (self.masker and self._has_credential_in_facts(span, self.masker)):
            facts = content_facts_of(self.hasher, original)
            facts = self._masked_facts(facts, original, self.masker) if self.masker else facts
            span = replace(span, attributes=span.attributes | facts_attribute(facts))
        return span if resource is span.resource else replace(span, resource=resource)

    @staticmethod
    def _has_credential_in_facts(span: Span, masker: Masker) -> bool:
        sent = span.attributes.get(FACTS)
        return isinstance(sent, str) and masker.id(sent) is not sent and sent_facts(span.attributes) is not None

    def _masked_facts(self, facts: F, original: Span, masker: Masker) -> F:
        """A budget's subject that is masked gets a sealed key, as with content off, so its limit still holds."""
        sent = [replace(subject, name=masker.id(subject.name)) for subject in facts.subjects]
        wanted = [name for name in self.budgeted() if name not in {*ALIASES, *(subject.attribute for subject in sent)}]
        nameless = [
            Subject(subject.attribute, masker.seal.subject_key(subject.key), "", subject.holder)
            for subject in read_subjects(original.attributes, {}, wanted)
            if masker.value(subject.attribute, subject.name) is not subject.name
        ]
        return replace(
            facts,
            tool=facts.tool and replace(facts.tool, name=masker.id(facts.tool.name)),
            agent=masker.text(facts.agent),
            conversation=masker.id(facts.conversation),
            user=masker.id(facts.user),
            subjects=(*sent, *nameless),
        )


def _with_only(span: Span, keys: set[str]) -> Span:
    attributes = {key: span.attributes[key] for key in keys.intersection(span.attributes)}
    return replace(span, attributes=attributes, status_message="", events=(), links=(), body=None)


def _content_of(span: Span) -> list[Any]:
    return [span.attributes, span.status_message, span.body, *(event.attributes for event in span.events)]


def _mapped(span: Span, attributes: Callable[[Any], Any], value: Callable[[Any], Any]) -> Span:
    changes: dict[str, Any] = {}
    if (new := attributes(span.attributes)) is not span.attributes:
        changes["attributes"] = new
    for name, old in (("name", span.name), ("status_message", span.status_message), ("body", span.body)):
        if old and (new := value(old)) is not old:
            changes[name] = new
    if span.events and (new := tuple(_mapped_part(event, attributes, value) for event in span.events)) != span.events:
        changes["events"] = new
    if span.links and (new := tuple(_mapped_part(link, attributes, value) for link in span.links)) != span.links:
        changes["links"] = new
    return replace(span, **changes) if changes else span


def _mapped_part(part: Part, attributes: Callable[[Any], Any], value: Callable[[Any], Any]) -> Part:
    named = {"name": value(part.name)} if isinstance(part, Event) else {}
    return replace(part, attributes=attributes(part.attributes), **named)
