"""Loads the settings, and words what is wrong with them."""

import difflib
import os
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from loopwatch.config.settings import Settings
from loopwatch.errors import UserError

DEFAULT_FILE = Path("loopwatch.yaml")
LARGEST_FILE = 2**20
PREFIX = "LOOPWATCH_"


class _Variables(Settings, BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_nested_delimiter="__", env_ignore_empty=True)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """YAML would let the later of two keys win in silence, and read a tool named `on` as True."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and not key.tag.endswith("merge"):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
                key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


def find_file(given: Path | None) -> Path | None:
    named = given or (Path(variable) if (variable := os.environ.get(f"{PREFIX}CONFIG")) else None)
    return named or next((path for path in (DEFAULT_FILE, DEFAULT_FILE.with_suffix(".yml")) if path.exists()), None)


def load_settings(given: Path | None = None, **options: Any) -> Settings:
    """The command's options win over variables, and variables over the file."""
    path = find_file(given)
    try:
        variables = EnvSettingsSource(_Variables)()
    except SettingsError as error:
        raise UserError(f"a {PREFIX}* variable can't be read: {error}") from None
    options = {name: value for name, value in options.items() if value is not None}
    try:
        return Settings.model_validate(_merged(_merged(_read(path) if path else {}, variables), options))
    except ValidationError as invalid:
        raise UserError(
            "; ".join(_explain(error, path, variables, options) for error in invalid.errors()[:5])
        ) from None


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise UserError(f"{path}: larger than the limit of 1 MiB")
        if pasted := re.search(rb"(?m)(?:^ *|:)\xc2\xa0", data):
            number = data.count(b"\n", 0, pasted.end()) + 1
            raise UserError(
                f"{path}: line {number}: a no-break space, as from a web page, stands where YAML needs a plain one"
            )
        document = yaml.load(data, _Loader)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its full text quotes the line, which may hold a secret
        line = f" line {error.problem_mark.line + 1}:" if error.problem_mark else ""
        hint = " (indent with spaces, not tabs)" if "'\\t'" in str(error.problem) else ""
        raise UserError(f"{path}:{line} {error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path}: not UTF-8 text ({error.reason} at position {error.position})") from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}: not valid YAML ({type(error).__name__})") from None
    if document is not None and not isinstance(document, dict):
        raise UserError(f"{path}: expected lines of 'key: value'")
    return document or {}


def _merged(under: Any, over: Any) -> Any:
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {key: _merged(under.get(key), value) for key, value in over.items()}
    return over


def _explain(error: ErrorDetails, path: Path | None, variables: dict[str, Any], options: dict[str, Any]) -> str:
    """Never the value itself."""
    place = [part for part in error["loc"] if part != "[key]"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
    text = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if error["type"] == "extra_forbidden":
        allowed = _allowed_keys(place[:-1])
        close = difflib.get_close_matches(str(place[-1]), allowed, 1)
        text = f"unknown key{f' (did you mean {close[0]}?)' if close else ''}; allowed: {', '.join(allowed)}"
    elif error["type"] == "model_type":
        text = f"should hold keys; allowed: {', '.join(_allowed_keys(place))}"
    given: Any = variables
    for part in place:
        given = given.get(part) if isinstance(given, dict) else given
    if place and place[0] in options:
        return f"--{key.replace('_', '-')}: {text}"
    if place and given is not None:
        return f"{PREFIX}{key.replace('.', '__').upper()}: {text}"
    return ": ".join(filter(None, (str(path or ""), key, text)))


def _allowed_keys(place: Sequence[str | int]) -> list[str]:
    section: type[BaseModel] = Settings
    is_name = False  # a name of the user's choosing, or an index, comes next
    for part in place:
        if is_name:
            is_name = False
            continue
        annotation: Any = section.model_fields[str(part)].annotation
        is_name = bool(get_args(annotation))
        section = get_args(annotation)[-1] if is_name else annotation
    return list(section.model_fields)
