"""The span of one request. It holds the request and the reply as JSON, in OpenInference's attributes."""

import json
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import msgspec
from opentelemetry import trace
from opentelemetry.context import Context

from loopwatch.guard.prompts import plain
from loopwatch.litellm.services import Service
from loopwatch.sdk.guarded_runs import GuardedRun
from loopwatch_collector.extract.dialects.litellm import PROXY_SCOPE
from loopwatch_collector.extract.dialects.signs import CACHE_HIT
from loopwatch_collector.extract.no_content import facts_attribute
from loopwatch_collector.extract.span_facts import content_facts_of
from loopwatch_collector.extract.values import dict_of, list_of, text_of
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.model.facts import Usage
from loopwatch_collector.model.span import STATUS_ERROR, Span

# An allow-list, since LiteLLM keeps headers and keys in the same dict as the request.
PROMPT_FIELDS = ("system", "instructions", "messages", "input")
MAX_ERROR_LENGTH = 2000


class CallSpan:
    """Each is a trace of its own. The server joins them by the guard's run, and by their call ids."""

    def __init__(self, service: Service, model: str, labels: Mapping[str, str], run: GuardedRun | None) -> None:
        self._service, self._content = service, dict[str, Any]()
        self._labels: dict[str, Any] = {"openinference.span.kind": "LLM", "llm.model_name": model, **labels}
        tracer = service.applications_tracer(PROXY_SCOPE)
        self._span = tracer.start_span(f"chat {model}", Context(), attributes=self._labels)
        self._replied_at: int | None = None
        if run:
            run.stamp(self._span, self._labels, "model", is_ending=False)
            self._span.set_attributes(self._labels)

    def read_request(self, body: Mapping[str, Any]) -> None:
        """Copies it now, as LiteLLM changes messages in place."""
        self._content["input.value"] = _json({name: body[name] for name in PROMPT_FIELDS if body.get(name)})
        for index, tool in enumerate(list_of(body.get("tools"))):
            self._content[f"llm.tools.{index}.tool.json_schema"] = _json(tool)

    def note_last_byte(self) -> None:
        """LiteLLM logs a call later, and by then the caller's next call may have begun."""
        self._replied_at = self._replied_at or time.time_ns()

    def read_deployment(self, details: Mapping[str, Any]) -> None:
        """The caller knows only the proxy's name for a model, which has no price."""
        settings = dict_of(details.get("litellm_params"))
        base_model = dict_of(details.get("standard_logging_object")).get("base_model") or settings.get("base_model")
        address = urlsplit(str(settings.get("api_base") or ""))
        found = {
            "llm.model_name": text_of(base_model or details.get("model")),
            "llm.provider": text_of(details.get("custom_llm_provider")),
            "server.address": address.hostname,
            "server.port": address.port,
            CACHE_HIT: details.get("cache_hit") is True,
        }
        self._labels |= {name: value for name, value in found.items() if value}

    def read_reply(self, reply: dict[str, Any], *, with_output: bool) -> None:
        if not with_output:  # LiteLLM has blanked it, and all calls would look equal. The next prompt holds them.
            reply = {name: reply.get(name) for name in ("id", "usage", "service_tier")}
        self._content["output.value"] = _json(reply | {"model": self._labels["llm.model_name"]})

    def read_usage(self, usage: Usage) -> None:
        counts = {
            "prompt": usage.input,
            "completion": usage.output,
            "prompt_details.cache_read": usage.cache_read,
            "prompt_details.cache_write": usage.cache_write,
        }
        self._labels |= {f"llm.token_count.{name}": count for name, count in counts.items()}

    def end(self, error: BaseException | None, *, with_content: bool) -> None:
        message = str(error)[:MAX_ERROR_LENGTH] if error else ""
        if error:
            self._labels["error.type"] = type(error).__name__
            self._span.set_status(trace.StatusCode.ERROR, message if with_content else None)
        self._span.set_attributes(self._labels | (self._content if with_content else self._facts(message)))
        self._span.end(self._replied_at)
        self._content = {}

    def _facts(self, error: str) -> dict[str, str]:
        status = STATUS_ERROR if error else 0
        whole = Span("", "", attributes=self._labels | self._content, status=status, status_message=error)
        return facts_attribute(self._service.listener.seal.facts(content_facts_of(Hasher.from_environment(), whole)))


def _json(value: Any) -> str:
    try:
        return msgspec.json.encode(value).decode()
    except (TypeError, UnicodeError):  # a hook has put its own objects there, or a text ends in half an emoji
        return json.dumps(plain(value), default=str)
