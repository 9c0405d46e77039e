"""Whether a tool may have done its work despite its error, as after a timeout."""

import re

_NO_REPLY = re.compile(
    r"timed?[ _-]?out|deadline[ _-]?(?:was )?exceeded|ETIMEDOUT|ECONNRESET|socket hang ?up|\bno (?:response|reply)\b"
    r"|(?:did ?n[o']t|never) (?:respond|reply|answer)"
    r"|connection[ _-]?(?:was )?(?:reset|aborted|closed|lost|broken|dropped)"
    r"|(?:server|remote)[ _-]?disconnected|closed (?:the )?connection|incomplete ?read|\bRead ?Error|unexpected EOF",
    re.IGNORECASE,
)
_REPLY = r"(?:response|reply|answer|result|output)"
_UNREADABLE = (
    r"(?:pars(?:e|ing)|decod(?:e|ing)|read(?:ing)?|deseriali[sz]\w+|unmarshal\w*|invalid|malformed|unreadable"
    r"|unpars\w+|unexpected|empty|truncated|incomplete|garbled)"
)
_BAD_REPLY = re.compile(
    rf"\b{_UNREADABLE}\W(?:\w{{1,20}}\W){{0,3}}{_REPLY}"
    rf"|{_REPLY}\W{{0,2}}(?:\w{{1,20}}\W){{0,4}}(?:{_UNREADABLE}|not (?:valid )?JSON|validation)",
    re.IGNORECASE,
)
# Parser errors, which don't say whether the request or the response was bad.
_BAD_JSON = re.compile(r"JSON ?Decode|Expecting value|Unexpected (?:token|end of)|(?:invalid|not valid) JSON", re.I)
_ABOUT_REQUEST = re.compile(r"argument|\bargs\b|param|(?<!JSON )input|request body|payload", re.IGNORECASE)
_NEVER_SENT = re.compile(
    r"\bconnect(?:ing)? to\b|\bto connect\b|\bconnect[ _]?(?:timeout|error)|(?-i:\bconnect(?::| timed| call| E[A-Z]))"
    r"|refused|ENOTFOUND|getaddrinfo|\bDNS\b|handshake|pool[ _-]?timeout|\block\b"
    r"|acquir|approval|rate.?limit|rolled back|\b(?:not|nothing was|never) (?:sent|executed|charged|applied|created)",
    re.IGNORECASE,
)
_ADDRESS = re.compile(r"\bhost=\S+|/\S+|\b[a-z0-9-]{1,63}(?:\.[a-z0-9-]{1,63})+\b")
GATEWAY_TIMEOUTS = ("504", "524")


def is_unclear(error: str, status: str) -> bool:
    """`status` is the HTTP status that the error names, if any. All but a gateway's timeout mean that it failed."""
    if status:
        return status in GATEWAY_TIMEOUTS
    if says_never_sent(error):
        return False
    if _NO_REPLY.search(error):
        return not re.search(r"invalid|validation|must be", error, re.IGNORECASE)  # a parameter may be named timeout
    return bool(_BAD_REPLY.search(error) or _BAD_JSON.search(error)) and not _ABOUT_REQUEST.search(error)


def says_never_sent(error: str) -> bool:
    return _NEVER_SENT.search(without_addresses(error)) is not None


def without_addresses(error: str) -> str:
    """The words of a host or a path, such as `dns.example.com/lock`, say nothing of what went wrong."""
    return _ADDRESS.sub(" ", error)
