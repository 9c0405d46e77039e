"""Puts masks such as `[masked password 3c07aa9f]` in the place of secrets.

The last word is a digest under the seal's secret. It shows which secrets are the same, and keeps ids apart.
"""

import json
import re
from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from loopwatch_collector.extract.dialects.common import ARGS_HASH, FACTS
from loopwatch_collector.extract.subjects import ALIASES, INHERITED
from loopwatch_collector.identity.jsontext import parse
from loopwatch_collector.identity.recent import RecentDict
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.redaction.fields import FIELD, SecretFields, is_secret
from loopwatch_collector.redaction.matches import Secret, without_escapes
from loopwatch_collector.redaction.shapes import possible_shapes, secrets_by_shape, tokens_in

PIECE_LENGTH = 4096  # characters, at least
LONG_TEXT_LENGTH = 2**15  # characters; a longer text is known by its beginning, and not hashed whole
MAX_PREFIXES = 4096
MAX_REMEMBERED = 50_000  # pieces, and keys
MAX_REMEMBERED_IN_PIECE = 20  # secrets
_BETWEEN_OBJECTS = re.compile(r"\}, ?\{")
_OBJECT_START = re.compile(r'\{"(?=\w)')  # no sign of a secret reaches across it
_MASK = re.compile(r"\[masked [\w ]{1,20} [0-9a-f]{8}\]")
ID_ATTRIBUTES = frozenset(key for keys in ALIASES.values() for key in keys)


@dataclass(frozen=True)
class Redaction:
    """What a user masks besides the credentials and card numbers."""

    fields: tuple[str, ...] = ()
    patterns: tuple[re.Pattern[str], ...] = ()


DEFAULT_REDACTION = Redaction()


class _SearchedPrefix(NamedTuple):
    """The beginning of a long text, up to a cut, and the secrets in it."""

    length: int = 0
    text_hash: int = 0
    secrets: tuple[Secret, ...] = ()

    def begins(self, text: str) -> bool:
        return _hash_up_to_cut(text, self.length) == self.text_hash


def _hash_up_to_cut(text: str, cut: int) -> int:
    """With the characters after the cut, which decide whether it is one."""
    return hash(text[: cut + len(", {")])


class Masker:
    """Finds and masks secrets. Each method returns its argument itself if nothing in it is masked."""

    def __init__(self, redaction: Redaction, ingest_token: str | None) -> None:
        self._fields, self._patterns, self._token = SecretFields(redaction.fields), redaction.patterns, ingest_token
        self._plain_keys: set[str] = set()  # attribute keys that are not the name of a secret
        # Pieces are remembered by their hashes, so that no text is kept.
        self._clean: RecentDict[int, bool] = RecentDict(MAX_REMEMBERED)
        self._found: dict[int, tuple[Secret, ...]] = {}
        self._prefixes: RecentDict[int, _SearchedPrefix] = RecentDict(MAX_PREFIXES)

    @property
    def seal(self) -> Seal:
        return Seal.shared(self._token)

    def rule_out(self, values: Iterable[Any]) -> None:
        """Marks as clean the short texts that show no sign of a secret, so that masking them is only a look-up.

        Starting twenty patterns costs more than running them over a short text, so they run over all texts at once.
        Messages and tool definitions recur inside texts that differ, so each JSON object is looked at only once.
        """
        if self._patterns:  # a user's pattern may be anchored to the start or end of a text
            return
        clean = self._clean
        short = {value for value in values if type(value) is str and len(value) <= PIECE_LENGTH}
        new = {text: _OBJECT_START.split(text) for text in short if not clean[hash(text)]}
        suspects = self._suspects(list(set().union(*new.values()))) if new else set()
        for text, parts in new.items():
            if not suspects or suspects.isdisjoint(parts):
                clean.remember(hash(text), True)

    def _suspects(self, texts: list[str]) -> set[str]:
        joined = without_escapes("\n".join(texts)).encode("ascii", "replace")
        signs = [*possible_shapes(joined), *self._fields.possible_keys(joined)]
        ends = list(accumulate([len(text) + 1 for text in texts])) if signs else []
        return {text for start, end in signs for text in texts[bisect(ends, start) : bisect(ends, end) + 1]}

    def attributes(self, attributes: Mapping[str, Any]) -> Any:
        # Most attributes are numbers, or texts that were seen before. This spares each of those a call.
        plain, is_clean, changes = self._plain_keys, self._clean.get, {}
        for key, value in attributes.items():
            if key in plain:
                kind = type(value)
                if kind is int or (kind is str and len(value) <= LONG_TEXT_LENGTH and is_clean(hash(value))):
                    continue
            if (new := self.value(key, value)) is not value:
                changes[key] = new
        return {**attributes, **changes} if changes else attributes

    def free_value(self, value: Any) -> Any:
        """A value that has no key, such as a span's name or a log record's body."""
        return self.text(value) if type(value) is str else self.value("", value)

    def value(self, key: str, value: Any) -> Any:
        if key in (FACTS, ARGS_HASH):
            return value
        if key in ID_ATTRIBUTES:
            return self.id(value) if isinstance(value, str) else value
        kind = None if key in self._plain_keys else self._fields.kind_of(key)
        if not kind:
            if len(self._plain_keys) >= MAX_REMEMBERED:
                self._plain_keys.clear()
            self._plain_keys.add(key)
        if isinstance(value, list | tuple):
            items = [self.value(key, item) for item in value]
            return value if all(new is old for new, old in zip(items, value, strict=True)) else items
        if isinstance(value, Mapping) and kind != FIELD:
            return self.attributes(value)
        if kind and value is not None and is_secret(kind, str(value).encode("ascii", "replace")):
            return value if isinstance(value, bool) else self._mask(kind, str(value))
        if not isinstance(value, str) or (masked := self.text(value)) is value:
            return value
        # This JSON holds the ancestors' attributes, whose ids must stay readable.
        is_inherited = key == INHERITED and isinstance(ancestors := parse(value), dict)
        return json.dumps(self.attributes(ancestors)) if is_inherited else masked

    def text(self, text: str) -> str:
        if len(text) > LONG_TEXT_LENGTH:
            return self._masked(text, self._secrets(text))
        if self._clean[hash(text)]:
            return text
        if len(text) <= PIECE_LENGTH:
            return self._masked(text, self._secrets_of_piece(text))
        if not (secrets := self._secrets(text)):
            self._clean.remember(hash(text), True)
        return self._masked(text, secrets)

    def id(self, text: str) -> str:
        """Budgets, search and erasure need user and conversation ids, so only a credential in one is masked."""
        return self._masked(text, list(tokens_in(text.encode("ascii", "replace"))))

    def _secrets(self, text: str) -> list[Secret]:
        """Each prompt repeats the one before, so it is cut between JSON objects and only new pieces are searched.

        A long one is cut only after the part that an earlier prompt is known to share with it.
        """
        key = hash(text[:LONG_TEXT_LENGTH])
        searched = self._prefixes[key]
        if not (searched and searched.begins(text)):
            searched = _SearchedPrefix()
        start, secrets = searched.length, list(searched.secrets)
        while cut := _BETWEEN_OBJECTS.search(text, start + PIECE_LENGTH):
            end = cut.start() + 1
            found = self._secrets_between(text, start, end)
            if any(secret.end == end for secret in found):  # it may go on past the cut
                break
            start = end
            secrets += found
        if start > searched.length + LONG_TEXT_LENGTH and len(secrets) <= MAX_REMEMBERED_IN_PIECE:
            self._prefixes.remember(key, _SearchedPrefix(start, _hash_up_to_cut(text, start), tuple(secrets)))
        return secrets + self._secrets_between(text, start, len(text))

    def _secrets_between(self, text: str, start: int, end: int) -> list[Secret]:
        found = self._secrets_of_piece(text[start:end])
        return [secret._replace(start=secret.start + start, end=secret.end + start) for secret in found]

    def _secrets_of_piece(self, piece: str) -> tuple[Secret, ...]:
        if self._clean[hash(piece)]:
            return ()
        if not (found := self._found.get(hash(piece)) or self._search(piece)):
            self._clean.remember(hash(piece), True)
        elif len(found) <= MAX_REMEMBERED_IN_PIECE:
            if len(self._found) * MAX_REMEMBERED_IN_PIECE >= MAX_REMEMBERED:
                self._found.clear()
            self._found[hash(piece)] = found
        return found

    def _search(self, piece: str) -> tuple[Secret, ...]:
        readable = without_escapes(piece)
        plain = readable.encode("ascii", "replace")  # one byte for each character
        found = [*secrets_by_shape(plain), *self._fields.secrets_in(plain)]
        for pattern in self._patterns:
            found += [Secret(*match.span(), "text") for match in pattern.finditer(readable) if match[0]]
        in_masks = {at for mask in _MASK.finditer(piece) for at in range(*mask.span())} if found else set()
        return tuple(secret for secret in found if secret.start not in in_masks)

    def _masked(self, text: str, secrets: Sequence[Secret]) -> str:
        if not secrets:
            return text
        parts, position = [], 0
        for secret in sorted(secrets, key=lambda secret: (secret.start, -secret.end)):
            if secret.start >= position:
                mask = self._mask(secret.kind, text[secret.start : secret.end])
                parts += [text[position : secret.start], secret.quote, mask, secret.quote]
            position = max(position, secret.end)
        return "".join([*parts, text[position:]])

    def _mask(self, kind: str, secret: str) -> str:
        return f"[masked {kind} {self.seal.digest(secret)[:8]}]"


@lru_cache(maxsize=8)
def masker_for(redaction: Redaction | None, ingest_token: str | None) -> Masker | None:
    """One for a process, since it remembers what it has searched."""
    return Masker(redaction, ingest_token) if redaction else None
