"""Finds whom a span's cost is charged to: its values of the attributes that budgets are set on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from loopwatch_collector.extract.dialects.common import (
    CONTENT_OFF,
    USER_KEYS,
    conversation,
    label,
    user,
    user_in_metadata,
)
from loopwatch_collector.model.facts import RESOURCE, ContentFacts, Subject
from loopwatch_collector.model.orders import key_of
from loopwatch_collector.model.span import Span

# On the agent's copy of a model span for Loopwatch: its ancestors' short attributes by span id, nearest first.
INHERITED = "loopwatch.inherited"
BUDGETS_HEADER = "Loopwatch-Budget-Attributes"
# What these words of `spend_by` stand for. They are ids that facts hold with content off too.
ALIASES = {
    "user": USER_KEYS,
    "conversation": ("gen_ai.conversation.id", "session.id"),
    "service": ("service.name",),
}
F = TypeVar("F", bound=ContentFacts)
_decode_inherited = msgspec.json.Decoder(dict[str, dict[str, Any]]).decode


def subject_in(attributes: Mapping[str, Any], attribute: str) -> str:
    """Empty where there is none. 42, 42.0 and "42" are one subject."""
    for key in ALIASES.get(attribute) or (attribute,):
        value = attributes.get(key)
        if isinstance(value, float):
            value = int(value) if value.is_integer() else repr(value)
        elif isinstance(value, bool):
            value = str(value).lower()
        elif isinstance(value, str | int):  # an enum's member is exported as its value
            value = str.__str__(value) if isinstance(value, str) else int(value)
        if name := label(value):
            return name
    return user_in_metadata(attributes) if attribute == "user" else ""


def conversation_and_user(attributes: Mapping[str, Any]) -> tuple[str, str]:
    """A span's own, or else its nearest ancestor's. The span around a request arrives only when the run is over."""
    chat, person = conversation(attributes), user(attributes)
    if INHERITED in attributes and not (chat and person):
        for _, values in _ancestors(attributes):
            chat, person = chat or conversation(values), person or user(values)
    return chat, person


def read_subjects(
    attributes: Mapping[str, Any], resource: Mapping[str, Any], budgeted: Sequence[str], with_names: bool = True
) -> tuple[Subject, ...]:
    """For each attribute, the nearest value."""
    holders, found = [("", attributes), *_ancestors(attributes), (RESOURCE, resource)], []
    for attribute in budgeted:
        for holder, values in holders:
            if name := subject_in(values, attribute):
                shown = name if with_names or attribute in ALIASES else ""
                found.append(Subject(attribute, key_of(attribute, name), shown, holder))
                break
    return tuple(found)


def with_subjects(facts: F, span: Span, budgeted: Sequence[str], with_names: bool = True) -> F:
    """Subjects that the agent sent are kept. For a span with content off, no name is stored."""
    with_names = with_names and CONTENT_OFF not in span.attributes
    sent = {subject.attribute for subject in facts.subjects}
    missing = [attribute for attribute in budgeted if attribute not in sent]
    found = read_subjects(span.attributes, span.resource, missing, with_names)
    return replace(facts, subjects=facts.subjects + found) if found else facts


def _ancestors(attributes: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if INHERITED in attributes:
        try:
            yield from ((label(holder), values) for holder, values in _decode_inherited(attributes[INHERITED]).items())
        except (ValueError, TypeError, RecursionError):
            return  # cut by a length limit, perhaps; the ancestors will tell when they arrive
