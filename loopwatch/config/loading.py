"""Loads the settings, and explains what is wrong with invalid ones."""

import codecs
import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from loopwatch.config.sections import SettingsLoader
from loopwatch.config.settings import Settings
from loopwatch.errors import UserError

DEFAULT_FILE = Path("loopwatch.yaml")
MAX_FILE_BYTES = 2**20
PREFIX = "LOOPWATCH_"
STALE_MOUNT_ERROR = (
    "it was replaced outside this container, which still has the old file; restart it, or mount the folder"
)


class _Variables(Settings, BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_nested_delimiter="__", env_ignore_empty=True)


def find_file(given: Path | None) -> Path | None:
    named = given or (Path(variable) if (variable := os.environ.get(f"{PREFIX}CONFIG")) else None)
    return named or next((path for path in (DEFAULT_FILE, DEFAULT_FILE.with_suffix(".yml")) if path.exists()), None)


@dataclass(frozen=True)
class FileSnapshot:
    """A snapshot of the settings file."""

    path: Path | None = None
    data: bytes = field(default=b"", repr=False)
    error: str = ""  # why it can't be read
    inode: int = 0

    @property
    def lines(self) -> list[str]:
        """Its lines, without comments and blank lines."""
        encoding = "utf-16" if self.data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        lines = (line.strip() for line in self.data.decode(encoding, "replace").splitlines())
        return [line for line in lines if line not in ("", "---") and not line.startswith("#")]


class SettingsFile:
    """The settings file, which can be re-read, and the command-line options that override it."""

    def __init__(self, given: Path | None = None, **options: Any) -> None:
        self._given = given
        self._options = {name: value for name, value in options.items() if value is not None}
        self._last: FileSnapshot | None = None

    def read(self) -> FileSnapshot:
        path = None
        try:
            path = find_file(self._given)
            if not path:
                self._last = FileSnapshot()
            elif not (self._last and (path.is_fifo() or path.is_char_device())):  # a pipe can be read only once
                with path.open("rb") as file:
                    status = os.fstat(file.fileno())
                    error = STALE_MOUNT_ERROR if self._last and not status.st_nlink and not path.is_symlink() else ""
                    self._last = FileSnapshot(path, file.read(MAX_FILE_BYTES + 1), error, status.st_ino)
        except OSError as problem:
            self._last = FileSnapshot(path, error=problem.strerror or type(problem).__name__)
        return self._last or FileSnapshot()

    def settings(self, contents: FileSnapshot) -> Settings:
        try:
            return _settings_of(contents, self._options)
        except (
            UserError
        ) as problem:  # a channel's URL is a secret, and a typo can put it in a key that the error quotes
            raise UserError(re.sub(r"\w+://[^\s';]+[^\s';:]", "<an address>", str(problem))) from None


def load_settings(given: Path | None = None, **options: Any) -> Settings:
    file = SettingsFile(given, **options)
    return file.settings(file.read())


def _settings_of(contents: FileSnapshot, options: dict[str, Any]) -> Settings:
    """Command-line options override environment variables, which override the file."""
    path = contents.path
    try:
        variables = EnvSettingsSource(_Variables)()
    except SettingsError as error:
        raise UserError(f"a {PREFIX}* variable can't be read: {error}") from None
    try:
        return Settings.model_validate(_merged(_merged(parsed(contents), variables), options))
    except ValidationError as invalid:
        raise UserError(
            "; ".join(_explain(error, path, variables, options) for error in invalid.errors()[:5])
        ) from None


def parsed(contents: FileSnapshot) -> dict[str, Any]:
    path, data = contents.path, contents.data
    if contents.error:
        raise UserError(f"{path}: {contents.error}")
    try:
        if len(data) > MAX_FILE_BYTES:
            raise UserError(f"{path}: larger than the limit of 1 MiB")
        if pasted := re.search(rb"(?m)(?:^ *|:)\xc2\xa0", data):
            number = data.count(b"\n", 0, pasted.end()) + 1
            raise UserError(
                f"{path}: line {number}: a no-break space, as from a web page, stands where YAML needs a plain one"
            )
        # `{}` stands for no settings, and YAML would refuse any that were added after it.
        document = yaml.load(re.sub(rb"(?m)^\{\}(?=\s*(#.*)?$)", b"", data), SettingsLoader)
    except yaml.MarkedYAMLError as error:  # its full text quotes the line, which may hold a secret
        line = f" line {error.problem_mark.line + 1}:" if error.problem_mark else ""
        hint = " (indent with spaces, not tabs)" if "'\\t'" in str(error.problem) else ""
        # YAML reads a secret that begins with * or ! as an alias or a tag, and the error would quote it.
        problem = re.sub(r"(alias|tag|tag handle) ['\"].*", r"\1; put the value in quotes", str(error.problem))
        raise UserError(f"{path}:{line} {problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path}: not UTF-8 text ({error.reason} at position {error.position})") from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}: not valid YAML ({type(error).__name__})") from None
    if document is not None and not isinstance(document, dict):
        raise UserError(f"{path}: expected lines of 'key: value'")
    return document or {}


def _merged(base: Any, overrides: Any) -> Any:
    if isinstance(base, dict) and isinstance(overrides, dict):
        return base | {key: _merged(base.get(key), value) for key, value in overrides.items()}
    return overrides


def _explain(error: ErrorDetails, path: Path | None, variables: dict[str, Any], options: dict[str, Any]) -> str:
    """Describes one validation error. It never quotes the value, which may be a secret."""
    key_path = [part for part in error["loc"] if part != "[key]"]
    if error["type"] == "extra_forbidden" or "[key]" in error["loc"]:  # `{token:abc}` is one key, with its value
        key_path[-1] = re.sub(r"(?s)([:= ]).+", r"\1…", str(key_path[-1]))
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key_path).lstrip(".")
    text = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if error["type"] == "extra_forbidden":
        allowed = _allowed_keys(key_path[:-1])
        close = difflib.get_close_matches(str(key_path[-1]), allowed, 1)
        text = f"unknown key{f' (did you mean {close[0]}?)' if close else ''}; allowed: {', '.join(allowed)}"
    elif error["type"] == "model_type":
        text = f"should hold keys; allowed: {', '.join(_allowed_keys(key_path))}"
    given: Any = variables
    for part in key_path:
        given = given.get(part) if isinstance(given, dict) else given
    if key_path and key_path[0] in options:
        return f"--{key.replace('_', '-')}: {text}"
    if key_path and given is not None:
        return f"{PREFIX}{key.replace('.', '__').upper()}: {text}"
    return ": ".join(filter(None, (str(path or ""), key, text)))


def _allowed_keys(key_path: Sequence[str | int]) -> list[str]:
    section: type[BaseModel] = Settings
    is_name = False  # a name of the user's choosing, or an index, comes next
    for part in key_path:
        if is_name:
            is_name = False
            continue
        annotation: Any = section.model_fields[str(part)].annotation
        is_name = bool(get_args(annotation))
        section = get_args(annotation)[-1] if is_name else annotation
    return list(section.model_fields)
