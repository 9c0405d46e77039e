"""Finds the values under keys such as `password`: in JSON at any depth of escaping, YAML, XML, headers, URLs, command
lines and code."""

import re
from collections.abc import Iterable, Iterator
from string import ascii_lowercase, ascii_uppercase

from loopwatch_collector.redaction.matches import Secret, is_placeholder

# A key has one of these names if it ends with it, in any case and with any separator between the words.
PASSWORDS = ("password", "passwd", "passphrase", "passcode", "pwd", "db pass", "smtp pass")
KEYS = (
    *("secret", "cvv", "cvc", "cvv2", "card number", "secret key base"),
    *(
        f"{use} key"
        for use in ("api", "secret", "access", "private", "account", "signing", "encryption", "subscription")
    ),
    *(f"{use} token" for use in ("api", "access", "refresh", "auth", "bearer", "session", "security", "bot")),
)
# These also name harmless things, so the value has to look drawn at random.
PERHAPS_TOKENS = ("token", "authorization", "auth", "pass", "cookie", "cookies", "credential", "credentials")
PASSWORD, KEY, TOKEN, FIELD = "password", "secret", "token", "field"
MAX_KEY_LENGTH = 64
MIN_VALUE_LENGTH = 3

_FOLDED = bytes.maketrans(f"{ascii_uppercase}=>".encode(), f"{ascii_lowercase}::".encode())
_WHOLE_KEY = re.compile(rb"[\w.-]*\Z")
_PAGING_KEY = re.compile(rb"page|paging|pagination|next|continuation|cursor|sync|idempotency|request", re.IGNORECASE)
_OPENING = re.compile(rb"""(?:=>|:=|[:=](?![=:])|(?<!-)>)[ \t]*(?:[bu](?=\\*["']))?(?P<quote>\\*["'])?""")
_ANY_QUOTE = re.compile(rb"""(\\*)(["'])""")
_QUOTE_OR_BRACKET = re.compile(rb"""(\\*["'])|([\[{])|[\]}]""")
_AFTER_STRING = re.compile(rb"[\s,;:.+)}\]\\]|\Z")
_JSON_NUMBER = re.compile(rb"-?[0-9][0-9.eE+-]*")
_BARE_WORD = re.compile(
    rb"""(?:(?:Basic|Bearer|Token|Bot)\ )?
    (?: (?!&\w+=|;[\w ]+=)[^\s"'`<\\] | \\+\?{5} | (?<=;)\ (?=[\w-]+=) | ;(?=\ [\w-]+=) )+ (?<![,;:.)\]}])""",
    re.VERBOSE,
)
_REST_OF_LINE = re.compile(rb"""(?:[^\r\n"<&\\]|\\+\?{5})+(?<![\s,])""")
_RANDOM = re.compile(rb"\ABasic \S{8}|(?=[\w+/%-]{0,40}?[0-9])(?=[\w+/%-]{0,40}?[A-Za-z])[A-Za-z0-9+/%-]{16}")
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
    """`names` are the user's own. Each is a whole key, or the last part of a dotted one."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        own = _backwards(names)
        kinds = {PASSWORD: _backwards(PASSWORDS), KEY: _backwards(KEYS), TOKEN: _backwards(PERHAPS_TOKENS)}
        kinds = ({FIELD: rf"(?:{own})(?![\w-])"} if own else {}) | kinds
        any_name = "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in kinds.items())
        # Read backwards, a key begins with its colon. So one quick pass finds all the names.
        self._key = re.compile(rf""":[ \t]?(?P<quote>["']\\*)?(?:{any_name})""".encode())

    def kind_of(self, key: str) -> str | None:
        """For a key that stands apart from its value, as an attribute's does."""
        text = f"{key}:".encode("ascii", "replace")
        found = self._key.match(text.translate(_FOLDED)[::-1])
        return found.lastgroup if found and not (found.lastgroup == TOKEN and _PAGING_KEY.search(text)) else None

    def secrets_in(self, text: bytes) -> Iterator[Secret]:
        for found in self._key.finditer(text.translate(_FOLDED)[::-1]):
            kind = found.lastgroup or ""
            name_start, name_end = len(text) - found.end(), len(text) - found.start(kind)
            before = text[max(name_start - MAX_KEY_LENGTH, 0) : name_start]
            prefix = _WHOLE_KEY.search(before)
            key = (prefix[0] if prefix else b"") + text[name_start:name_end]
            opening = _OPENING.match(text, len(text) - found.start() - 1)
            if not opening or (kind == TOKEN and _PAGING_KEY.search(key)):
                continue
            if opening[0].startswith(b">") and not _is_element(text, key, name_end):
                continue
            key_quote = (found["quote"] or b"")[::-1]
            if opening["quote"]:
                secret = _quoted_value(text, opening, kind, is_key_quoted=bool(key_quote))
            elif key_quote:
                secret = _json_value(text, opening.end(), kind, key_quote) if opening[0].startswith(b":") else None
            else:
                secret = _bare_value(text, opening, kind, key)
            if secret and is_secret(kind, text[secret.start : secret.end]):
                yield secret


def is_secret(kind: str, value: bytes) -> bool:
    if kind == FIELD:
        return bool(value) and not value.startswith(b"[masked ")
    if kind == TOKEN:
        return b"[masked " not in value and _RANDOM.search(value) is not None
    return len(value) >= MIN_VALUE_LENGTH and not is_placeholder(value)


def _backwards(names: Iterable[str]) -> str:
    spaced = (re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", name).encode("ascii", "replace").decode() for name in names)
    words = (re.split(r"[\s_.-]+", name.strip().lower()[::-1]) for name in spaced)
    return "|".join("[ _.-]?".join(map(re.escape, each)) for each in sorted(words, key=len, reverse=True))


def _is_element(text: bytes, key: bytes, key_end: int) -> bool:
    return text.endswith(b"<" + key, 0, key_end) and text.startswith(b"</", text.find(b"<", key_end))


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
    found = (_REST_OF_LINE if is_phrase else _BARE_WORD).match(text, opening.end())
    if not found or not (is_phrase or kind == FIELD or _is_literal(text, found, separator, key)):
        return None
    return Secret(*found.span(), kind)


def _is_literal(text: bytes, found: re.Match[bytes], separator: bytes, key: bytes) -> bool:
    """Code has a variable, a type or a call there, and prose has the rest of a sentence."""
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
