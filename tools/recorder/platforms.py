"""Saves runs of the scripted model as Langfuse, LangSmith and Phoenix export them.

    python tools/recorder/platforms.py langsmith
    python tools/recorder/platforms.py langfuse
    python tools/recorder/platforms.py phoenix http://127.0.0.1:6006

Phoenix's files come from a server of your own. For the other two, the SDK traces a real agent, and what it sends is
saved through its own model of the API's answer.
"""

import json
import os
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import Mock

from model import running_model
from record import TELEMETRY_OFF, TEST_DATA

SCENARIOS = {"error_loop": "openai", "cached_tokens": "anthropic", "loop": "client"}
TASK = {"role": "user", "content": "Where is my order?"}


def lookup_orders(customer: str, limit: int) -> str:
    """Look up a customer's recent orders."""
    if customer.startswith("broken"):
        raise RuntimeError("order service unavailable")
    return f"no orders for {customer}"


def run_langchain(url: str, provider: str, callback: object) -> None:
    from langchain.agents import create_agent
    from langchain.agents.middleware import ToolRetryMiddleware
    from langchain.chat_models import init_chat_model

    name, url = ("claude-haiku-4-5", url) if provider == "anthropic" else ("gpt-4o-mini", f"{url}/v1")
    model = init_chat_model(name, base_url=url, api_key="none")
    agent = create_agent(model, [lookup_orders], middleware=[ToolRetryMiddleware(max_retries=0)], name="support")
    agent.invoke({"messages": [TASK]}, {"callbacks": [callback]})


def run_by_hand(client: object, tool: Callable[..., str]) -> None:
    messages = [TASK]
    while calls := (
        said := client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message
    ).tool_calls:
        messages = [*messages, said.model_dump(exclude_none=True)]
        for call in calls:
            result = tool(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


@contextmanager
def scenario_urls() -> Iterator[dict[str, str]]:
    with running_model() as url:
        yield {scenario: f"{url}/{scenario}/{scenario}" for scenario in SCENARIOS}


def langsmith() -> Iterator[tuple[str, str]]:
    from langchain_core.tracers import LangChainTracer
    from langsmith import Client, schemas, traceable, tracing_context, wrappers
    from openai import OpenAI

    runs: dict[str, dict] = {}

    def receive(method: str, url: str, **options: object) -> Mock:
        sent = json.loads(options["data"])
        runs.setdefault(sent["id"], {}).update({key: value for key, value in sent.items() if value is not None})
        return Mock(status_code=200)

    session = Mock(request=receive)
    client = Client("http://127.0.0.1:1", api_key="none", session=session, auto_batch_tracing=False, info={})
    with scenario_urls() as urls:
        for scenario, kind in SCENARIOS.items():
            runs.clear()
            if kind == "client":
                openai = wrappers.wrap_openai(OpenAI(base_url=f"{urls[scenario]}/v1", api_key="none"))
                with tracing_context(enabled=True, client=client):
                    tool = traceable(run_type="tool")(lookup_orders)
                    traceable(name="support")(lambda: run_by_hand(openai, tool))()  # noqa: B023
            else:
                run_langchain(urls[scenario], kind, tracer := LangChainTracer(client=client))
                tracer.wait_for_futures()
            for run in runs.values():
                run["extra"].pop("runtime", None)
                run["error"] = run.get("error") and run["error"].partition('  File "')[0]  # it has this machine's paths
            yield f"{scenario}.jsonl", "".join(schemas.Run(**run).model_dump_json() + "\n" for run in runs.values())


def langfuse() -> Iterator[tuple[str, str]]:
    from langfuse import Langfuse, observe
    from langfuse.api import ObservationV2
    from langfuse.langchain import CallbackHandler
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    def as_stored(usage: dict) -> dict:
        """The server makes parts that don't overlap of OpenAI's counts."""
        if "prompt_tokens" not in usage:
            return usage
        stored = {"total": usage["total_tokens"]}
        for side, theirs in (("input", "prompt_tokens"), ("output", "completion_tokens")):
            parts = {f"{side}_{name}": count for name, count in usage[f"{theirs}_details"].items()}
            stored |= parts | {side: usage[theirs] - sum(parts.values())}
        return stored

    def observation(span: object) -> dict:
        fields = {key.removeprefix("langfuse.observation."): value for key, value in span.attributes.items()}
        return ObservationV2(
            id=f"{span.context.span_id:016x}",
            trace_id=f"{span.context.trace_id:032x}",
            parent_observation_id=span.parent and f"{span.parent.span_id:016x}",
            project_id="shop",
            name=span.name,
            type=fields["type"].upper(),
            start_time=datetime.fromtimestamp(span.start_time // 10**6 / 1000, UTC),
            end_time=datetime.fromtimestamp(span.end_time // 10**6 / 1000, UTC),
            model=fields.get("model.name"),
            usage_details=as_stored(json.loads(fields.get("usage_details", "{}"))),
            metadata={key[9:]: value for key, value in fields.items() if key.startswith("metadata.")},
            **{key: fields.get(key) for key in ("input", "output", "level", "status_message")},
        ).dict()

    exporter = InMemorySpanExporter()
    client = Langfuse(public_key="none", secret_key="none", base_url="http://127.0.0.1:1", span_exporter=exporter)
    with scenario_urls() as urls:
        for scenario, kind in SCENARIOS.items():
            exporter.clear()
            if kind == "client":
                from langfuse.openai import OpenAI

                openai = OpenAI(base_url=f"{urls[scenario]}/v1", api_key="none")
                observe(name="support")(lambda: run_by_hand(openai, observe(as_type="tool")(lookup_orders)))()  # noqa: B023
            else:
                run_langchain(urls[scenario], kind, CallbackHandler())
            client.flush()
            own = [span for span in exporter.get_finished_spans() if "langfuse.observation.type" in span.attributes]
            page = {"data": list(map(observation, own)), "meta": {}}
            yield f"{scenario}.json", json.dumps(page, default=datetime.isoformat) + "\n"


def phoenix(url: str) -> Iterator[tuple[str, str]]:
    import base64
    import re

    from google.protobuf.json_format import Parse
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
    from phoenix.client import Client

    recording = (TEST_DATA / "recordings/openai-agents-openinference/error_loop.json").read_text()
    recording = re.sub(
        r'(Id": ?")([0-9a-f]+)', lambda m: m[1] + base64.b64encode(bytes.fromhex(m[2])).decode(), recording
    )
    body = Parse(recording, ExportTraceServiceRequest()).SerializeToString()
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    fetch(urllib.request.Request(f"{url}/v1/traces", body, {"Content-Type": "application/x-protobuf"}))
    time.sleep(10)  # it stores them in the background
    yield "api.json", fetch(f"{url}/v1/projects/default/spans").read().decode()
    yield "api-otlp.json", fetch(f"{url}/v1/projects/default/spans/otlpv1").read().decode()
    frame = Client(base_url=url).spans.get_spans_dataframe(project_identifier="default")
    yield "dataframe.csv", frame.to_csv()
    yield "dataframe.jsonl", frame.to_json(orient="records", lines=True, date_format="iso", date_unit="us")


if __name__ == "__main__":
    os.environ |= TELEMETRY_OFF
    name, *arguments = sys.argv[1:]
    folder = Path(TEST_DATA, "exports", name)
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in {"langsmith": langsmith, "langfuse": langfuse, "phoenix": phoenix}[name](*arguments):
        (folder / file).write_text(text)
