"""Tells a shell command that only reads from one that may change something."""

import re
from typing import Any

MAX_LENGTH = 2000  # characters; a longer one is a script
_COMMAND_FIELDS = "command", "cmd"
_READER = re.compile(
    r"\s*(?:(?:ba)?sh -l?c |xargs (?:-\S+ )*)*(?:[ef]?grep|rg|ag|find|fd|locate|which|ls|tree|cat|head|tail|nl|wc"
    r"|awk|sed -n|sort|uniq|cut|diff|stat|file|strings|xxd|ps|cd|pwd|echo|true|:"
    r"|git (?:status|diff|log|show|grep|blame))(?:\s|$)"
)
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
_HARMLESS_REDIRECT = re.compile(r"\d?>&\d|[\d&]?> ?/dev/null")
_WRITES = re.compile(r">|-delete\b|-exec (?!grep)")
_SEPARATOR = re.compile(r"[;&|\n]+")


def command_in(arguments: Any) -> str:
    """Empty if the arguments hold none. A lone word is more likely an action, such as "click"."""
    command = next(filter(None, map(arguments.get, _COMMAND_FIELDS)), None) if isinstance(arguments, dict) else None
    if isinstance(command, list):
        return " ".join(map(str, command))
    return command if isinstance(command, str) and (" " in command or _READER.match(command)) else ""


def only_inspects(command: str) -> bool:
    """When it prints nothing, it has then found nothing, and not quietly done its work."""
    if len(command) > MAX_LENGTH:
        return False
    bare = _HARMLESS_REDIRECT.sub("", _QUOTED.sub("", command))
    return not _WRITES.search(bare) and all(_READER.match(part) for part in _SEPARATOR.split(bare) if part.strip())
