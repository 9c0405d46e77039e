"""Finds secrets by their format: API keys, JWTs, private keys, card numbers and passwords in URLs and commands.

This runs on every span in the agent's process. Python's `re` is about ten times as quick on a pattern that begins with
a literal. So some patterns run on a copy of the text in which every digit is 0, or every word character is x.
"""

import re
from collections.abc import Iterator
from itertools import chain
from string import ascii_letters, digits

from loopwatch_collector.redaction.matches import Secret, is_placeholder

_WORD_CHARACTERS = f"{ascii_letters}{digits}_-".encode()
_AS_WORDS = bytes(ord("x") if byte in _WORD_CHARACTERS else ord(" ") for byte in range(256))
_AS_ZEROS = bytes.maketrans(digits.encode(), b"0" * len(digits))
_LONG_WORD = b"x" * 18  # the shortest token is the header of a JWT
_TOKEN = re.compile(
    rb"""(?> (?<=%)[0-9A-Fa-f]{2} | )  # a URL's escape before it
    (?: (?P<JWT> eyJ[\w-]+\.[\w-]{4,}\.[\w-]+(?:\.[\w-]+){0,2} | eyJ[\w-]+\.eyJ[\w-]+ )
    | (?P<key>
        (?: sk- | [sr]k_(?:live|test)_ | whsec_                                  # model providers and Stripe
          | gh[pousr]_ | github_pat_ | glpat- | pypi- | dckr_pat_                # code hosts and registries
          | xox[a-z]- | xapp- | shp(?:at|ss|ca)_ | dop_v1_ | GOCSPX- | lin_api_  # Slack and other services
          | gsk_ | xai- | pplx- | nvapi- | tvly- | pcsk_ | lsv2_                 # models, search and tracing
        ) (?=[\w-]*?[A-Za-z0-9]{12}) [\w-]+
        | (?:hf|npm|r8|sk|ntn)_[A-Za-z0-9]{30,}
        | (?:AKIA|ASIA)[A-Z0-9]{16}(?![\w-])                                     # AWS
        | AIza[\w-]{30,} | (?<=ya29\.)[\w.-]+[\w-]                               # Google
        | (?<=\bSG\.)[\w-]+\.[\w-]{20,}                                          # SendGrid
        | (?<=[0-9]{8}:)AA[\w-]{30,}                                             # Telegram
    ))""",
    re.VERBOSE,
)
_KEY_HEADER = re.compile(rb"PRIVATE KEY(?: BLOCK)?-----")
_KEY_LINES = re.compile(rb"[A-Za-z0-9+/]{24,}(?:(?:[A-Za-z0-9+/=\s]|\\+[\s/])*[A-Za-z0-9+/=])?")
_RANDOM_WORD = rb"((?=[\w+/%-]{0,80}?[a-zA-Z0-9]{16})(?=[a-zA-Z+/%_-]{0,40}[0-9])[\w+/%-]{20,}=*)"
# Under a lower-case name, such as `cache_key`, there is more often an id.
_KEY_VARIABLE = re.compile(
    rb"""_KEY(?<!PUBLIC_KEY)(?<!CACHE_KEY)(?<!GPG_KEY)(?<!IDEMPOTENCY_KEY)[\\"'\] ]*+[=:][\\"' ]*+""" + _RANDOM_WORD
)
# On lower-case text. The group is the secret.
_AFTER_CUE = (
    ("password", re.compile(rb"""://[^\s:/@"'\\]{0,200}:(?![0-9]+[?#,])([^\s/"'\\]{1,200})@""")),
    ("password", re.compile(rb"""curl [^\n]{0,400}?(?:-u|--user) \\*["']?[\w.@-]*:([^\s"'\\]{3,})""")),
    (
        "password",
        re.compile(
            rb"""password (?:is:? |to )?\\*["'`]?(?=[^\s"'`\\]{0,40}?[0-9])([^\s"'`\\=:({][^\s"'`\\(\[]{4,}[\w!])"""
        ),
    ),
    ("token", re.compile(rb"bearer(?: |%20)((?=[\w.~+/-]*[0-9]|[a-z]{20})[\w.~+/-]{7,}[\w~+/-]=*)")),
    ("password", re.compile(rb"""auth=?\(\\*["'][^"'\\]{1,200}\\*["'], ?\\*["']([^\s"'\\]{3,})\\*["']\)""")),
    ("password", re.compile(rb"""mysql(?:dump|admin)? -[^\n|;&"]{0,400}? -p\\*["']?(?![0-9]+\b)([^\s"'\\]{3,})""")),
    ("key", re.compile(rb"""key(?:(?<=[?&]key)=|(?<=api[ _-]key) (?:is:? )?[\\"'`]*+)""" + _RANDOM_WORD)),
    ("token", re.compile(rb"sig(?<=[?&-]sig)(?:nature)?=" + _RANDOM_WORD)),  # of a link that needs no login
    ("token", re.compile(rb"%3d(?:(?<=_token%3d)|(?<=api_key%3d)|(?<=secret%3d)|(?<=password%3d))([\w.~-]{6,})")),
    ("token", re.compile(rb"hooks\.slack\.com/\w+/\w+/[\w/]+/(\w{20,})")),
)
# Each is a sign by itself, since JSON may stand between the command and the end of its password.
_COMMANDS = (re.compile(rb"curl "), re.compile(rb"mysql"))
# It takes only the first group, so that a number just before a card hides nothing. A longer row of numbers is no card.
_CARD_LAYOUT = re.compile(
    rb"""0000 (?<![\w./\#+-]0000) (?<!0000\ 0000\ 0000)
    (?= ( 0{10,12} | (?:\ 0000){3}(?!(?:\ 0000){2}) | (?:-0000){3} | [ -]000000[ -]0{4,5} ) (?!\w|[.-]0) )""",
    re.VERBOSE,
)
# Visa, Mastercard, Discover, UnionPay and JCB; American Express; Diners Club.
_CARD_ISSUER = re.compile(rb"(?:4\d|5[1-5]|2[2-7]|6[0245]|35)\d{14}|3[47]\d{13}|3[068]\d{12}")
_AFTER_ID_KEY = re.compile(rb"""(?:\bids?|_ids?|[a-z]Ids?|IDs?|seed|hash)[\\"']*\s*[:= ][\s\\"'\[]*\Z""")
# From the last quote to a number that is a JSON value itself, and not part of a string.
_BEFORE_JSON_NUMBER = re.compile(rb"""(\\*")[:,][\s\[\],0-9.]*\Z""")
LOOK_BACK = 200  # characters


def tokens_in(text: bytes) -> Iterator[Secret]:
    """API keys and JWTs."""
    words, end = text.translate(_AS_WORDS) + b" ", 0
    while (start := words.find(_LONG_WORD, end)) >= 0:
        end = words.find(b" ", start)
        if token := _TOKEN.match(text, start):
            yield Secret(*token.span(token.lastgroup or 0), token.lastgroup or "")


def secrets_by_shape(text: bytes) -> Iterator[Secret]:
    yield from tokens_in(text)
    lowered = text.lower()
    for kind, pattern in _AFTER_CUE:
        for found in pattern.finditer(lowered):
            if not is_placeholder(text[found.start(1) : found.end(1)]):
                yield Secret(*found.span(1), kind)
    yield from (Secret(*found.span(1), "key") for found in _KEY_VARIABLE.finditer(text))
    yield from _private_keys(text)
    yield from _card_numbers(text)


def possible_shapes(text: bytes) -> Iterator[tuple[int, int]]:
    """Where `secrets_by_shape` looks closer. It finds nothing in a text that has none."""
    lowered = text.lower()
    yield from ((token.start, token.end) for token in tokens_in(text))
    for found in chain(
        *[pattern.finditer(lowered) for _, pattern in _AFTER_CUE],
        *[pattern.finditer(lowered) for pattern in _COMMANDS],
        _KEY_VARIABLE.finditer(text),
        _KEY_HEADER.finditer(text),
        _CARD_LAYOUT.finditer(text.translate(_AS_ZEROS)),
    ):
        yield found.span()


def _private_keys(text: bytes) -> Iterator[Secret]:
    """Code may have each line in quotes of its own, and a key that was cut off has no footer."""
    for header in _KEY_HEADER.finditer(text):
        end = following.start() if (following := _KEY_HEADER.search(text, header.end())) else len(text)
        if b"BEGIN" not in text[max(header.start() - 20, 0) : header.start()]:
            continue
        footer = text.find(b"-----END", header.end(), end)
        for lines in _KEY_LINES.finditer(text, header.end(), footer if footer >= 0 else end):
            if footer < 0 and lines.start() > header.end() + LOOK_BACK:
                break
            yield Secret(*lines.span(), "private key")


def _card_numbers(text: bytes) -> Iterator[Secret]:
    for found in _CARD_LAYOUT.finditer(text.translate(_AS_ZEROS)):
        written = text[found.start() : found.end(1)]
        number, before = written.translate(None, b" -"), text[max(found.start() - LOOK_BACK, 0) : found.start()]
        # One in fifty ids of 16 digits would pass for a card.
        if _CARD_ISSUER.fullmatch(number) and _passes_luhn(number) and not _AFTER_ID_KEY.search(before):
            as_json = _BEFORE_JSON_NUMBER.search(before) if written == number else None
            yield Secret(found.start(), found.end(1), "card number", as_json[1].decode() if as_json else "")


def _passes_luhn(number: bytes) -> bool:
    from_right = [digit - ord("0") for digit in reversed(number)]
    return (sum(from_right[::2]) + sum(sum(divmod(digit * 2, 10)) for digit in from_right[1::2])) % 10 == 0
