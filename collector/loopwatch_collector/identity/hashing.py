"""Hashes under which equal JSON values are equal, however they were spelled."""

import os
import re
from collections.abc import Collection
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from loopwatch_collector.identity.jsontext import NOT_JSON, exact, parse, spell
from loopwatch_collector.model.facts import Arguments

VERSION = "v1"
KEY_VARIABLE = "LOOPWATCH_HASH_KEY"
MOST_FIELDS = 32  # arguments with more top-level fields are compared whole
DATA_KEY = "~"  # marks the digest of a key that is no parameter's name, such as an address, for a seal to hide
_PARAMETER = re.compile(r"(?=.{1,48}\Z)[$@]?[A-Za-z_][A-Za-z_-]*(?:[0-9][A-Za-z_-]*){0,3}")

# What instrumentors and scrubbers leave in place of a value. Two such values may have differed.
WITHHELD = re.compile(
    rb"__REDACTED__|[\[<](?:redacted|masked|elided|filtered|truncated|scrubbed due to)\b[^\]>]{0,60}[\]>]"
    rb'|"(?:REDACTED|\*{3,})"|\.\.\. ?\(?truncated\)?"',
    re.IGNORECASE,
)
_MAY_BE_WITHHELD = re.compile(rb"[<\[*]|\.\.\.|REDACTED")
_SLEEP = re.compile(rb'sleep[ (]\d|"action":"wait"')


def is_withheld(text: bytes) -> bool:
    return bool(_MAY_BE_WITHHELD.search(text) and WITHHELD.search(text))


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


@lru_cache(maxsize=4096)
def name_digest(name: str) -> str:
    """Never keyed: the server has to find a field or an agent by its name."""
    return blake2b(encoded(name), digest_size=4).hexdigest()


@lru_cache(maxsize=4096)
def _field_key(name: str) -> str:
    return name_digest(name) if _PARAMETER.fullmatch(name) else DATA_KEY + name_digest(name)


class Hasher:
    """Makes hashes such as `v1:9f…`, or `v1-3c07aa:9f…` under a key."""

    def __init__(self, key: str | None = None) -> None:
        secret = blake2b(encoded(key)).digest() if key else b""
        self._blank = blake2b(key=secret, digest_size=16)
        self._scheme = f"{VERSION}-{self.digest(b'key id')[:6]}:" if key else f"{VERSION}:"

    @classmethod
    def from_environment(cls) -> "Hasher":
        return cls(os.environ.get(KEY_VARIABLE))

    def digest(self, data: bytes) -> str:
        state = self._blank.copy()
        state.update(data)
        return state.hexdigest()

    def hash(self, data: bytes) -> str:
        return self._scheme + self.digest(data)

    def arguments(self, given: Any, *, whole: bool) -> Arguments | None:
        """None when the arguments are absent, redacted or perhaps cut. `whole` says that no limit cut the text."""
        if not (known := _comparable(given, whole)):
            return None
        value, text = known
        fields = None
        if isinstance(value, dict) and len(value) <= MOST_FIELDS:
            fields = {_field_key(name): self.digest(spell([name, item]))[:12] for name, item in value.items()}
        return Arguments(self.hash(text), fields, broken=value is NOT_JSON, sleeps=_SLEEP.search(text) is not None)

    def arguments_hash(self, given: Any, *, whole: bool) -> str | None:
        known = _comparable(given, whole)
        return self.hash(known[1]) if known else None


def _comparable(given: Any, whole: bool) -> tuple[Any, bytes] | None:
    """The value of the arguments, and its one spelling."""
    if given is None:
        return None
    if not isinstance(given, str):
        value = exact(given)
        if value is NOT_JSON:
            return None
    elif whole and not given.strip():
        value = {}  # how streams spell a call with no arguments
    else:
        value = parse(given)
    if not whole and not isinstance(value, dict | list):
        return None
    text = b"text:" + encoded(given) if value is NOT_JSON else spell(value)
    return None if is_withheld(text) else (value, text)


def scheme(found: str) -> str:
    return found.partition(":")[0]


def differ(one: str | None, other: str | None) -> bool:
    """True only when both are known, comparable and unequal."""
    return one is not None and other is not None and one != other and scheme(one) == scheme(other)


def without_fields(arguments: Arguments, ignored: Collection[str]) -> str:
    """What is left to compare when some top-level fields don't count."""
    if not ignored or arguments.fields is None:
        return arguments.hash
    left_out = {name_digest(name) for name in ignored}
    kept = sorted(digest for name, digest in arguments.fields.items() if name.removeprefix(DATA_KEY) not in left_out)
    return f"{scheme(arguments.hash)}-fields:{''.join(kept)}"
