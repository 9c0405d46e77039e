"""Finds the values under keys such as `password`: in JSON at any depth of escaping, YAML, XML, headers, URLs, command
lines, Markdown and code."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from string import ascii_lowercase, ascii_uppercase

from loopwatch_collector.redaction.matches import Secret, is_placeholder

# A key has one of these names if it ends with it, in any case and with any separator between the words.
PASSWORDS = (
    *("password", "passwd", "passphrase", "passcode", "pwd", "db pass", "smtp pass"),
    *("password 1", "password 2", "password confirm", "password confirmation"),
)
KEYS = (
    *("secret", "cvv", "cvc", "cvv2", "card number", "secret key base"),
    *(
        f"{use} key"
        for use in ("api", "secret", "access", "private", "account", "signing", "encryption", "subscription")
    ),
    *(f"{use} token" for use in ("api", "access", "refresh", "auth", "bearer", "session", "security", "bot")),
)
# These also name harmless things, so the value has to look random.
AMBIGUOUS_NAMES = ("token", "authorization", "auth", "pass", "cookie", "cookies", "credential", "credentials")
PASSWORD, KEY, TOKEN, FIELD = "password", "secret", "token", "field"
MAX_KEY_LENGTH = 64
MIN_VALUE_LENGTH = 3
MAX_CHECKED_LENGTH = 200

_FOLDED = bytes.maketrans(f"{ascii_uppercase}=>".encode(), f"{ascii_lowercase}::".encode())
_KEY_START = r"(?![\w-])"
_WHOLE_KEY = re.compile(rb"[\w.-]*\Z")
_PAGING_KEY = re.compile(rb"(?:pag(?:e|ing|ination)|next|continuation|cursor|sync|idempotency).?token", re.IGNORECASE)
_OPENING = re.compile(
    rb"""(?:=>|:=|[:=](?![=:])|(?<!-)>) (?:\*\*(?=\ ))? [ \t]* (?:`|(?:[bu](?=\\*["']))?(?P<quote>\\*["']))?""",
    re.VERBOSE,
)
# A name that is itself a value: {"name": "DB_PASSWORD", "value": …} in JSON or YAML, and ("x-api-key", …) in code.
_VALUE_KEY = re.compile(rb"""value(\\*["']|):""")
_NAME_BEFORE_VALUE = re.compile(rb"""(?:name|key)[\\"']*: ?[\\"']*([\w.-]+)[\\"']*[,\s][\s\\"']*\Z""")
_PAIR = re.compile(rb"""\(b?\\*+["']([\w.-]{4,64})\\*+["'], ?b?(\\*+["'])""")
_ANY_QUOTE = re.compile(rb"""(?<!\\)(\\*+)(["'])""")
_QUOTE_OR_BRACKET = re.compile(rb"""(?<!\\)(\\*+["'])|([\[{])|[\]}]""")
_AFTER_STRING = re.compile(rb"[\s,;:.+)}\]\\]|\Z")
_JSON_NUMBER = re.compile(rb"-?[0-9][0-9.eE+-]*")
_BARE_WORD = re.compile(
    rb"""(?:(?:Basic|Bearer|Token|Bot)\ )?
    (?: (?!&\w+=|;[\w ]{1,40}=)[^\s"'`<\\] | \\+\?{5} | (?<=;)\ (?=[\w-]+=) | ;(?=\ [\w-]+=) )+ (?<![,;:.)\]}])""",
    re.VERBOSE,
)
_REST_OF_LINE = re.compile(rb"""(?:[^\r\n"<&\\]|\\+\?{5})+(?<![\s,])""")
_RANDOM = re.compile(
    rb"""\A(?:Basic|Bearer|Token|Bot)\ [\w+/=.-]{6}
    | (?=[A-Za-z0-9+/%-]{16}) (?=[\w+/%-]{0,40}?[0-9]) [\w+/%-]{0,40}?[A-Za-z]
    | (?=[A-Za-z]{24}) [A-Za-z]{0,20}?[a-z][A-Z]{2}""",
    re.VERBOSE,
)
_EXPRESSION = re.compile(rb"[(\[{|>*&!~/]|[A-Za-z_][\w.]*(?:[(\[]|->|::)|[A-Za-z_]\w*\.[\w.]*[A-Za-z]\Z")
_IDENTIFIER = re.compile(rb"[A-Za-z_-]+\Z")
_VARIABLE = re.compile(rb"\w*_\w*\Z")
_TYPE_OR_VARIABLE = re.compile(
    rb"(?i:none|null|nil|true|false|undefined|str|string|bytes|int|bool|boolean|any|required|optional)\Z"
    rb"|.*_|[A-Z][a-z]+[A-Z]"
)
_END_OF_LINE = re.compile(rb"""\\*[\r\n"]|\Z""")
_END_OF_WORD = re.compile(rb"""\\*[\s"'&]|;\w|;?\Z""")


class SecretFields:
    """Finds secrets by their keys. `names` are the user's own: whole keys, or the last part of a dotted key."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        own = _backwards(names)
        kinds = {FIELD: own, PASSWORD: _backwards(PASSWORDS), KEY: _backwards(KEYS), TOKEN: _backwards(AMBIGUOUS_NAMES)}
        any_name = "|".join(
            f"(?P<{kind}>{'|'.join(map(_pattern, listed))}){_KEY_START if listed is own else ''}"
            for kind, listed in kinds.items()
            if listed
        )
        # Read backwards, a key begins with its colon, so one pass finds all names. Most keys fail on two letters.
        endings = {re.escape(words[0][:2]) for listed in kinds.values() for words in listed}
        self._key = re.compile(
            rf""":[ \t]?+[\]*`]*+(?>(?P<quote>["']\\*+)?)(?=(?:{"|".join(sorted(endings))}))(?:{any_name})""".encode()
        )

    def kind_of(self, key: str) -> str | None:
        """For a key that stands apart from its value, as an attribute's does."""
        text = f"{key}:".encode("ascii", "replace")
        found = self._key.match(text.translate(_FOLDED)[::-1])
        return found.lastgroup if found and not (found.lastgroup == TOKEN and _PAGING_KEY.search(text)) else None

    def secrets_in(self, text: bytes) -> Iterator[Secret]:
        folded = text.translate(_FOLDED)
        yield from self._under_keys(text, folded)
        yield from self._in_records(text, folded)
        yield from self._in_pairs(text)

    def possible_keys(self, text: bytes) -> Iterator[tuple[int, int]]:
        """Where `secrets_in` looks closer. It finds nothing in a text that has none."""
        folded = text.translate(_FOLDED)
        yield from ((len(text) - key.end(), len(text) - key.start()) for key in self._key.finditer(folded[::-1]))
        yield from (found.span() for found in chain(_VALUE_KEY.finditer(folded), _PAIR.finditer(text)))

    def _under_keys(self, text: bytes, folded: bytes) -> Iterator[Secret]:
        last_end = 0
        for found in reversed(list(self._key.finditer(folded[::-1]))):
            kind = found.lastgroup or ""
            name_start, name_end = len(text) - found.end(), len(text) - found.start(kind)
            if name_end < last_end:
                continue
            before = text[max(name_start - MAX_KEY_LENGTH, 0) : name_start]
            prefix = _WHOLE_KEY.search(before)
            key = (prefix[0] if prefix else b"") + text[name_start:name_end]
            opening = _OPENING.match(text, len(text) - found.start() - 1)
            if not opening or (kind == TOKEN and _PAGING_KEY.search(key)):
                continue
            if opening[0].startswith(b">") and not _is_element(text, key, name_end):
                continue
            if secret := _value(text, opening, kind, key, (found["quote"] or b"")[::-1]):
                last_end = secret.end
                yield secret

    def _in_records(self, text: bytes, folded: bytes) -> Iterator[Secret]:
        last_end = 0
        for found in _VALUE_KEY.finditer(folded):
            name = _NAME_BEFORE_VALUE.search(folded, max(found.start() - MAX_CHECKED_LENGTH, last_end), found.start())
            kind = name and self.kind_of(name[1].decode())
            opening = _OPENING.match(text, found.end() - 1)
            if name and kind and opening and (secret := _value(text, opening, kind, name[1], found[1])):
                last_end = secret.end
                yield secret

    def _in_pairs(self, text: bytes) -> Iterator[Secret]:
        """The second has to look random, since ("password", "email") lists names."""
        for found in _PAIR.finditer(text):
            if kind := self.kind_of(found[1].decode()):
                end = _end_of_string(text, found.end(), found[2])
                if is_secret(TOKEN, text[found.end() : end]):
                    yield Secret(found.end(), end, kind)


def is_secret(kind: str, value: bytes) -> bool:
    if kind == FIELD:
        return bool(value) and not value.startswith(b"[masked ")
    if kind == TOKEN:
        return b"[masked " not in value and _RANDOM.search(value) is not None
    return len(value) >= MIN_VALUE_LENGTH and not is_placeholder(value)


def _backwards(names: Iterable[str]) -> list[list[str]]:
    """Each name as a list of its words, spelled backwards. The longest names come first."""
    spaced = (re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", name).encode("ascii", "replace").decode() for name in names)
    return sorted((re.findall(r"[^\s_.-]+", name.lower()[::-1]) or [name] for name in spaced), key=len, reverse=True)


def _pattern(words: list[str]) -> str:
    return "[ _.-]?".join(map(re.escape, words))


def _is_element(text: bytes, key: bytes, key_end: int) -> bool:
    return text.endswith(b"<" + key, 0, key_end) and text.startswith(b"</", text.find(b"<", key_end))


def _value(text: bytes, opening: re.Match[bytes], kind: str, key: bytes, key_quote: bytes) -> Secret | None:
    if opening["quote"]:
        secret = _quoted_value(text, opening, kind, is_key_quoted=bool(key_quote))
    elif key_quote:
        secret = _json_value(text, opening.end(), kind, key_quote) if opening[0].startswith(b":") else None
    else:
        secret = _bare_value(text, opening, kind, key)
    return secret if secret and is_secret(kind, text[secret.start : secret.end]) else None


def _quoted_value(text: bytes, opening: re.Match[bytes], kind: str, is_key_quoted: bool) -> Secret | None:
    start = opening.end()
    end = _end_of_string(text, start, opening["quote"])
    # In "Enter your password: ", the quote ends a string and opens none.
    if not is_key_quoted and (_AFTER_STRING.match(text, start) or re.search(rb'\n|"[,:}\]]', text[start:end])):
        return None
    return Secret(start, end, kind)


def _end_of_string(text: bytes, start: int, quote: bytes) -> int:
    """Each time that JSON is put in a string, every backslash doubles and each quote gains one."""
    depth = len(quote) - 1
    for found in _ANY_QUOTE.finditer(text, start):
        backslashes = len(found[1]) % (2 * depth + 2)
        if found[2] == quote[-1:] and backslashes <= depth:
            return found.end() - 1 - backslashes
    return len(text)


def _json_value(text: bytes, start: int, kind: str, key_quote: bytes) -> Secret | None:
    """Only under the user's own names is a whole object masked: a tool's schema has one under `password`."""
    if number := _JSON_NUMBER.match(text, start):
        return Secret(start, number.end(), kind, key_quote.decode())
    if kind != FIELD or not text.startswith((b"{", b"["), start):
        return None
    depth, position = 0, start
    while found := _QUOTE_OR_BRACKET.search(text, position):
        position = _end_of_string(text, found.end(), found[1]) + len(found[1]) if found[1] else found.end()
        depth += 0 if found[1] else 1 if found[2] else -1
        if not depth:
            return Secret(start, position, kind, key_quote.decode())
    return Secret(start, len(text), kind, key_quote.decode())


def _bare_value(text: bytes, opening: re.Match[bytes], kind: str, key: bytes) -> Secret | None:
    separator = opening[0]
    is_phrase = separator == b">" or (kind == FIELD and separator != b"=")
    value = _REST_OF_LINE if is_phrase else _BARE_WORD
    # Only its start is checked. Otherwise a long word that is full of keys would be read again for each key.
    start = value.match(text, opening.end(), opening.end() + MAX_CHECKED_LENGTH)
    if not start or not is_secret(kind, start[0]):
        return None
    if not (is_phrase or kind == FIELD or _is_literal(text, start, separator, key)):
        return None
    return Secret(*(value.match(text, opening.end()) or start).span(), kind)


def _is_literal(text: bytes, found: re.Match[bytes], separator: bytes, key: bytes) -> bool:
    """Whether the value is a literal, and not a variable, a type, a call or the rest of a sentence."""
    value = found[0]
    if _EXPRESSION.match(value) or (separator == b"= " and _VARIABLE.match(value)):
        return False
    if not _IDENTIFIER.match(value):
        return True
    if separator == b"=" and key.isupper():
        return not value.isupper() and value not in (b"None", b"true", b"false", b"True", b"False")
    if _TYPE_OR_VARIABLE.match(value) or (key.lower().endswith(value.lower()) and separator != b": "):
        return False
    ending = {b"=": _END_OF_WORD, b": ": _END_OF_LINE}.get(separator)
    return ending is not None and ending.match(text, found.end()) is not None
