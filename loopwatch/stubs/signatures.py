"""Makes a function's signature from a tool's JSON schema, since frameworks make the schema from the signature.

Python evaluates an annotation that is a string, so no text from a schema is ever used as one.
"""

import keyword
import re
from collections.abc import Mapping, Sequence
from inspect import Parameter, Signature
from typing import Annotated, Any, Literal, Optional, Union

from typing_extensions import TypedDict  # pydantic refuses the standard one before Python 3.12

from loopwatch_collector.extract.values import dict_of, list_of, text_of

MAX_DEPTH = 5  # a schema may refer to itself
Schema = dict[str, Any]
_TYPES: dict[str, Any] = {"string": str, "integer": int, "number": float, "boolean": bool, "null": type(None)}
_TYPE_NAMES = {kind: name for name, kind in _TYPES.items()}
# These take values that are only known at run time.
_Annotated: Any = Annotated
_Literal: Any = Literal
_Optional: Any = Optional
_Union: Any = Union
_TypedDict: Any = TypedDict
_List: Any = list


def parameter_name(name: str) -> str:
    """`from` becomes `from_`, and `file-path` becomes `file_path`."""
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)
    plain = plain if plain[:1].isalpha() else f"arg_{plain}"
    return f"{plain}_" if keyword.iskeyword(plain) else plain


def signature_of(schema: Schema) -> Signature:
    parameters = {}
    for name, given in dict_of(schema.get("properties")).items():
        annotation = _annotation(dict_of(given), schema, 0)
        default: Any = Parameter.empty
        if name not in list_of(schema.get("required")):
            annotation, default = _Optional[annotation], dict_of(given).get("default")
        if description := text_of(dict_of(given).get("description")):
            annotation = _Annotated[annotation, description]
        name = parameter_name(name)
        parameters[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
    return Signature(list(parameters.values()), return_annotation=str)


def schema_of(values: Sequence[Any], depth: int = 0) -> Schema:
    """The schema that these values fit, for a tool whose own was not recorded."""
    options: list[Schema] = [{"type": name} for kind, name in _TYPE_NAMES.items() if kind in map(type, values)]
    if depth < MAX_DEPTH and (lists := [value for value in values if isinstance(value, list)]):
        options.append({"type": "array", "items": schema_of([item for each in lists for item in each], depth + 1)})
    if depth < MAX_DEPTH and (objects := [value for value in values if isinstance(value, Mapping)]):
        names = list(dict.fromkeys(name for each in objects for name in each))
        properties = {name: schema_of([each[name] for each in objects if name in each], depth + 1) for name in names}
        required = [name for name in names if all(name in each for each in objects)]
        options.append({"type": "object", "properties": properties, "required": required})
    return options[0] if len(options) == 1 else {"anyOf": options}


def _annotation(schema: Schema, root: Schema, depth: int) -> Any:
    if depth > MAX_DEPTH:
        return Any
    if reference := text_of(schema.get("$ref")):
        defined = dict_of(root.get("$defs") or root.get("definitions"))
        return _annotation(dict_of(defined.get(reference.rpartition("/")[2])), root, depth + 1)
    choices = list_of(schema.get("enum"))
    if choices and all(type(choice) in (str, int, bool) for choice in choices):
        return _Literal[tuple(choices)]
    options = list_of(schema.get("anyOf") or schema.get("oneOf"))
    if options := options or [schema | {"type": kind} for kind in list_of(schema.get("type"))]:
        return _Union[tuple(_annotation(dict_of(option), root, depth + 1) for option in options)]
    kind = text_of(schema.get("type")).lower()  # Gemini's are in capitals
    if kind == "array":
        return _List[_annotation(dict_of(schema.get("items")), root, depth + 1)]
    if kind == "object":
        return _object_annotation(schema, root, depth)
    return _TYPES.get(kind, Any)


def _object_annotation(schema: Schema, root: Schema, depth: int) -> Any:
    properties = dict_of(schema.get("properties"))
    fields = {name: _annotation(dict_of(given), root, depth + 1) for name, given in properties.items()}
    return _TypedDict("Fields", fields, total=False) if fields else dict[str, Any]
