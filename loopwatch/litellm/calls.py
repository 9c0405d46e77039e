"""One request on its way through the proxy, which several of LiteLLM's hooks each see a part of."""

import asyncio
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from litellm.litellm_core_utils.redact_messages import should_redact_message_logging

from loopwatch.guard.clients.runs import ClientTurn
from loopwatch.litellm.call_span import CallSpan
from loopwatch_collector.extract.values import dict_of
from loopwatch_collector.identity.jsontext import parse
from loopwatch_collector.internal_errors import report_internal_error

CALL_ID = "loopwatch_call_id"  # LiteLLM's own id can be chosen by the caller, and so may repeat
LOG_TIMEOUT = 5  # seconds after a reply; LiteLLM logs none for `no-log`, nor for some broken streams
_calls: "weakref.WeakValueDictionary[str, ProxiedCall]" = weakref.WeakValueDictionary()


class ProxiedCall:
    """The guard reads a reply before the caller gets it. The span waits for LiteLLM's log, which knows the price."""

    def __init__(self, data: dict[str, Any], turn: ClientTurn | None, span: CallSpan) -> None:
        self._turn, self.span = turn, span
        self._id, self._partial_line = os.urandom(12).hex(), b""
        self._has_ended = False  # the log may come before the reply is delivered
        self._timer: asyncio.TimerHandle | None = None
        logging = data["litellm_logging_obj"]
        self._details: Mapping[str, Any] = logging.model_call_details
        logging.loopwatch_call = _calls[self._id] = self  # so it is freed with the request, however that ends
        data["litellm_metadata" if "litellm_metadata" in data else "metadata"][CALL_ID] = self._id

    @staticmethod
    def of(data: Mapping[str, Any]) -> "ProxiedCall | None":
        ids = (dict_of(data.get(name)).get(CALL_ID) for name in ("litellm_metadata", "metadata"))
        return next(filter(None, (_calls.get(each) for each in ids if isinstance(each, str))), None)

    def read(self, part: Any) -> None:
        """Takes a whole reply, or one chunk of a stream."""
        if self._turn:
            for event in self._events_in(part):
                self._turn.read(event)

    def note_delivered(self) -> None:
        self.span.note_last_byte()
        if self._turn:
            self._turn.fail()  # it does nothing after a reply, and a stream may have broken before one
        if not self._has_ended:
            self._timer = asyncio.get_running_loop().call_later(LOG_TIMEOUT, self._end_unlogged)

    def end_with_log(self, details: Mapping[str, Any], reply: Any) -> None:
        self._details = details
        self.span.read_deployment(details)
        reply = getattr(reply, "response", None) or reply  # a stream of the Responses API is logged as its last event
        body = dict_of(_as_dict(reply))
        if usage := getattr(reply, "usage", None):  # it can be of another API's type, and the dump then loses it
            body["usage"] = _as_dict(usage)
        self.span.read_reply(body, with_output=self._may_log_content())
        self._end(None)

    def end_without_log(self, error: BaseException | None) -> None:
        if self._turn:
            self._turn.fail()
            if usage := self._turn.usage:
                self.span.read_usage(usage)
        self.span.read_deployment(self._details)
        self._end(error)

    def _end_unlogged(self) -> None:
        try:
            self.end_without_log(None)
        except Exception:
            report_internal_error("trace a proxy's call")

    def _end(self, error: BaseException | None) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._has_ended:
            self._has_ended = True
            self.span.end(error, with_content=self._may_log_content())

    def _may_log_content(self) -> bool:
        return not should_redact_message_logging(self._details)

    def _events_in(self, part: Any) -> Iterator[Any]:
        if not isinstance(part, bytes | str):
            yield _as_dict(part)
            return
        # The Messages API's stream is passed on as server-sent events, cut anywhere.
        text = self._partial_line + (part if isinstance(part, bytes) else part.encode(errors="replace"))
        *lines, self._partial_line = text.split(b"\n")
        yield from (parse(line[5:].decode(errors="replace")) for line in lines if line.startswith(b"data:"))


def _as_dict(reply: Any) -> Any:
    return reply.model_dump(exclude_none=True, warnings=False) if hasattr(reply, "model_dump") else reply
