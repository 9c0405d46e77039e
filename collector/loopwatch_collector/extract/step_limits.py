"""Looks in a span for the signs of a step limit that the dialects list."""

import re

from loopwatch_collector.extract.dialects import DIALECTS
from loopwatch_collector.extract.dialects.common import error_of, has_failed
from loopwatch_collector.extract.token_counts import count
from loopwatch_collector.model.span import Span

_SIGNS = [dialect.step_limit for dialect in DIALECTS]
_ANY_FRAMEWORK = r"max(?:imum)?[ _](?:tool[ _])?(?:iterations?|steps)\b.{0,20}(?:reached|exceeded)"
_ERRORS = re.compile("|".join([_ANY_FRAMEWORK, *(error for signs in _SIGNS for error in signs.errors)]), re.IGNORECASE)


def is_reported(span: Span) -> bool:
    if has_failed(span):
        return _ERRORS.search(f"{span.status_message[:400]} {' '.join(error_of(span))[:400]}") is not None
    return any(signs.is_reported(span) for signs in _SIGNS if signs.is_reported)


def may_be_silent(span: Span) -> bool:
    return not has_failed(span) and any(signs.may_be_silent(span.attributes) for signs in _SIGNS if signs.may_be_silent)


def declared(span: Span) -> int:
    return max(count(span.attributes.get(signs.limit_attribute)) for signs in _SIGNS if signs.limit_attribute)
