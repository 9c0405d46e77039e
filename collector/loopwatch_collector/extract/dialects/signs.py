"""Signs, in any dialect, that a call was made or that its arguments were lost."""

import re
from functools import lru_cache

from loopwatch_collector.extract.dialects.common import PREVENTED
from loopwatch_collector.extract.dialects.dialect import Attributes
from loopwatch_collector.extract.tool_definitions import schema_in, tools_in
from loopwatch_collector.extract.values import first_of, list_of, text_of

FINISH_REASONS = (
    "gen_ai.response.finish_reasons",
    "llm.finish_reason",
    "ai.response.finishReason",
    "gen_ai.completion.0.finish_reason",
    "stop_reason",
)
_ASKS = re.compile(r"tool[_-]?(?:call|use)|function[_-]?call", re.IGNORECASE)
_DEFINITIONS = re.compile(r"gen_ai\.tool\.definitions|ai\.prompt\.tools|llm\.tools\.\d+\.tool\.json_schema")
_MODEL_KEY = re.compile(
    r"(?:prompt|input|completion|output)[_.]?token|token_count\.|^(?:gen_ai|llm)\.(?:request\.)?model|^gen_ai\.prompt\.",
    re.IGNORECASE,
)
_TOOL_KEY = re.compile(r"(?:^|\.)tool(?:[_.]?call)?[_.]?(?:name|arguments|args|input)$", re.IGNORECASE)
# Other products name a span's kind under a key of their own, such as `langfuse.observation.type`.
_KIND_KEY = re.compile(r"(?:span|observation|run)[_.]?(?:kind|type)$", re.IGNORECASE)
_KINDS = {"llm": "model", "generation": "model", "chat_model": "model", "tool": "tool", "tool_call": "tool"}
_URL_KEYS = frozenset({"url.full", "http.url"})  # of a client; a server's span has only a path
_MODEL_URL = re.compile(
    r"(?:/chat/completions|/v1/(?:messages|responses|completions)|[gG]enerateContent|/model/.+/(?:converse|invoke)[\w-]*)$"
)
CACHE_HIT = "litellm.cache_hit"  # from LiteLLM's own callback, or from `instrument()` on a span of any dialect
OTHER_OPERATIONS = ("create_agent", "invoke_workflow", "retrieval", "execute_tool")


def asks_for_tools(attributes: Attributes) -> bool:
    """By the reason that the model gave for stopping, which is recorded with content off too."""
    reasons = first_of(attributes, *FINISH_REASONS)
    return any(_ASKS.search(text_of(reason)[:100]) for reason in list_of(reasons) or [reasons])


def needs_arguments(attributes: Attributes) -> dict[str, bool]:
    """For each tool whose schema can be seen, whether it has a required parameter."""
    tools = (tool for key in filter(_DEFINITIONS.fullmatch, attributes) for tool in tools_in(attributes[key]))
    schemas = {text_of(tool.get("name")): schema_in(tool) for tool in tools}
    return {name: bool(list_of(schema.get("required"))) for name, schema in schemas.items() if schema is not None}


def looks_like(attributes: Attributes) -> str:
    """For a span that no dialect reads: "model", "tool", "model_request" for HTTP to a model's API, or nothing."""
    if "openinference.span.kind" in attributes or PREVENTED in attributes:
        return ""  # it says what it is, and that is no call
    if attributes.get("gen_ai.operation.name") in OTHER_OPERATIONS:
        return ""
    found = set()
    for key in filter(_sign, attributes):
        sign, value = _sign(key), text_of(attributes[key])[:500]
        if sign == "url":
            sign = "model_request" if _MODEL_URL.search(value.partition("?")[0]) else ""
        found.add(_KINDS.get(value.lower()) if sign == "kind" else sign)
    return next((kind for kind in ("model", "tool", "model_request") if kind in found), "")


@lru_cache(maxsize=2048)
def _sign(key: str) -> str:
    if key in _URL_KEYS:
        return "url"
    patterns = (("model", _MODEL_KEY), ("tool", _TOOL_KEY), ("kind", _KIND_KEY))
    return next((sign for sign, pattern in patterns if pattern.search(key[:200])), "")
