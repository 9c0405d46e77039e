"""`instrument()`, the one line that an application adds."""

from typing import Any

from opentelemetry import trace

from loopwatch.guard.clients.switch import guard_clients
from loopwatch.guard.guard import Guard
from loopwatch.sdk.instrument import start_tracing
from loopwatch.sdk.redacting import RedactOptions


def instrument(
    service_name: str | None = None,
    *,
    content: bool | None = None,
    endpoint: str | None = None,
    guard: bool | Guard | None = None,
    integrations: bool | None = None,
    redact: bool | RedactOptions | None = None,
    tracer_provider: trace.TracerProvider | None = None,
) -> trace.TracerProvider:
    """Sends this process's spans to Loopwatch, with a hash of the arguments on each tool span. It never raises.

    It joins the global tracer provider, or sets one up, and returns it. It also traces the model clients and
    frameworks in use, for Loopwatch alone. Spans leave in the background and are flushed at exit. A second call adds
    nothing, except that it can turn content or the integrations off, and change `redact` or `guard`.

    Args:
        service_name: The agent's name in Loopwatch. By default, the provider's own or OTEL_SERVICE_NAME.
        content: False sends only facts: no prompt, argument, result or error text. By default, LOOPWATCH_CONTENT.
        endpoint: The server's address. By default LOOPWATCH_ENDPOINT, then the standard OTEL_EXPORTER_OTLP_*
            variables, then the local server.
        guard: True, or a `Guard` with your settings, guards every run at the OpenAI, Anthropic and LiteLLM clients.
            By default, LOOPWATCH_GUARD, which is off.
        integrations: False leaves it to the application to trace clients and frameworks. By default,
            LOOPWATCH_INTEGRATIONS.
        redact: Credentials and card numbers are masked before they leave. `{"fields": [...], "patterns": [...]}`
            masks more, and False nothing. By default, LOOPWATCH_REDACT.
        tracer_provider: A provider to join in place of the global one.
    """
    guard_clients(guard)  # first, so that an instrumentor wraps the guard and not the other way round
    return start_tracing(
        service_name,
        content=content,
        endpoint=endpoint,
        integrations=integrations,
        redact=redact,
        tracer_provider=tracer_provider,
    )


class Instrumentor:
    """The entry point that `opentelemetry-instrument` loads, to trace an application without changing its code."""

    def instrument(self, **options: Any) -> None:
        instrument(tracer_provider=options.get("tracer_provider"))
