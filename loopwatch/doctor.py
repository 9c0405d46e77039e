"""`loopwatch doctor`: reports what `instrument()` would do in this environment.

It needs only the base install, and imports none of the libraries that it reports on.
"""

import argparse
import logging
import os
import platform
import re
from collections.abc import Iterator, Sequence
from enum import StrEnum
from importlib import metadata
from typing import NamedTuple
from urllib.parse import urlsplit

from loopwatch.sdk.instrument import NEEDS_GRPC
from loopwatch.sdk.integrations.integration import Integration
from loopwatch.sdk.integrations.switches import INTEGRATIONS
from loopwatch.sdk.transport import Destination, GrpcTransport, HttpTransport, SendResult, destination
from loopwatch.sdk.variables import is_on
from loopwatch.terminal import escape_controls

SUMMARY = "Check the agent's environment: what would be traced, and whether the server takes its spans."
SELF_TRACING = {
    "autogen-core": "AutoGen",
    "strands-agents": "Strands",
    "google-adk": "Google ADK",
    "agent-framework-core": "Microsoft Agent Framework",
}
AUTH_ERRORS = ("HTTP 401", "HTTP 403", "UNAUTHENTICATED", "PERMISSION_DENIED")


class Level(StrEnum):
    OK = "ok"
    NOTE = "note"
    PROBLEM = "PROBLEM"


class Line(NamedTuple):
    """One line of the report."""

    level: Level
    text: str


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("loopwatch doctor", description=SUMMARY, epilog="Exits with 1 on a problem.")
    parser.add_argument("--endpoint", help="the address that the agent gives to instrument(), if it gives one")
    return examine(parser.parse_args(arguments).endpoint)


def examine(endpoint: str | None) -> int:
    """Prints the findings, and returns the exit status."""
    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)  # it logs unparsable headers, which may hold a token
    print(f"Loopwatch {_version('loopwatch')}, OpenTelemetry SDK {_version('opentelemetry-sdk')}, ", end="")
    print(f"Python {platform.python_version()}")
    try:
        target = destination(endpoint or os.environ.get("LOOPWATCH_ENDPOINT"))
        is_loopwatch, server = target.is_loopwatch, _server(target)
    except ImportError:
        is_loopwatch, server = True, Line(Level.PROBLEM, NEEDS_GRPC)
    except (OSError, ValueError) as error:  # its text may quote a secret
        is_loopwatch = True
        server = Line(Level.PROBLEM, f"The address, token or a certificate can't be used ({type(error).__name__}).")
    lines = [*_libraries(is_loopwatch), *_settings(), server]
    for line in lines:
        print(f"{line.level:8}{escape_controls(line.text)}")
    return int(any(line.level is Level.PROBLEM for line in lines))


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _libraries(is_loopwatch: bool) -> Iterator[Line]:
    self_tracing = {title: version for name, title in SELF_TRACING.items() if (version := _version(name))}
    installed = [integration for integration in INTEGRATIONS if _version(integration.distribution)]
    for title, version in self_tracing.items():
        yield Line(Level.OK, f"{title} {version}: traces itself")
    # Frameworks install clients for their own use.
    has_framework = bool(self_tracing) or any(
        integration.model_modules and not _install_command(integration) for integration in installed
    )
    for integration in installed:
        name = f"{integration.title[0].upper()}{integration.title[1:]} {_version(integration.distribution)}"
        if not is_on("LOOPWATCH_INTEGRATIONS"):
            yield Line(Level.NOTE, f"{name}: traced only if the agent turns that on, as LOOPWATCH_INTEGRATIONS is off")
        elif not (command := _install_command(integration)):
            yield _traced(integration, name, is_loopwatch)
        elif other := _other_instrumentor(integration):
            yield Line(Level.NOTE, f"{name}: traced only if the agent turns on {other}. Or run: {command}")
        elif integration.is_client and has_framework:
            yield Line(
                Level.NOTE, f"{name}: traced only under a framework. If the agent calls it itself, run: {command}"
            )
        else:
            yield Line(Level.PROBLEM, f"{name}: not traced. Run: {command}")
    if not self_tracing and not installed:
        yield Line(Level.NOTE, "No known model client or framework is installed. Is this the agent's environment?")


def _traced(integration: Integration, name: str, is_loopwatch: bool) -> Line:
    if is_loopwatch:
        return Line(Level.OK, f"{name}: traced by {integration.package} {_version(integration.package)}")
    fix = "The OTEL_EXPORTER_OTLP_* address may be another backend's; set LOOPWATCH_ENDPOINT"
    return Line(Level.PROBLEM, f"{name}: not traced, unless the agent turns that on itself. {fix}")


def _install_command(integration: Integration) -> str:
    """The pip command that installs a compatible instrumentor. Empty if one is already installed."""
    if not _version(integration.package):
        return f"pip install {integration.package}"
    if integration.package == integration.distribution:
        return ""
    from opentelemetry.instrumentation.dependencies import get_dist_dependency_conflicts  # comes with an instrumentor

    conflict = get_dist_dependency_conflicts(metadata.distribution(integration.package))
    return f"pip install -U {integration.package} {integration.distribution}" if conflict else ""


def _other_instrumentor(integration: Integration) -> str | None:
    ending = re.compile(integration.distribution.removesuffix("-core").replace("-", "[-_]?") + r"([-_]v\d)?$")
    names = (
        entry_point.dist.name
        for entry_point in metadata.entry_points(group="opentelemetry_instrumentor")
        if entry_point.dist
    )
    return next((name for name in names if ending.search(name) and name != integration.package), None)


def _settings() -> Iterator[Line]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        yield Line(Level.PROBLEM, "OTEL_SDK_DISABLED is true, so no span is made.")
    if (sampler := os.environ.get("OTEL_TRACES_SAMPLER", "always_on").lower()).endswith("always_off"):
        yield Line(Level.PROBLEM, "OTEL_TRACES_SAMPLER drops every run.")
    elif sampler and not sampler.endswith("always_on"):
        yield Line(Level.NOTE, "OTEL_TRACES_SAMPLER is set. A run that it drops is not judged or priced.")
    if not is_on("LOOPWATCH_CONTENT"):
        yield Line(Level.NOTE, "LOOPWATCH_CONTENT is off, so only facts are sent.")


def _server(target: Destination) -> Line:
    """Checks the server by sending it an empty OTLP request."""
    address = urlsplit(target.url if "://" in target.url else f"//{target.url}")
    name = f"{address.hostname}{f':{address.port}' if address.port else ''}"  # the rest may hold a secret
    transport = GrpcTransport(target) if target.is_grpc else HttpTransport(target)
    reply = transport.send(b"")
    cause = reply.cause
    has_token = "authorization" in target.headers
    if cause.startswith(AUTH_ERRORS):
        refusal = "refuses the token" if has_token else "wants a token"
        return Line(Level.PROBLEM, f"{name} {refusal}. Set LOOPWATCH_INGEST_TOKEN to the server's ingest token.")
    if reply.result is not SendResult.TAKEN:
        return Line(
            Level.PROBLEM, f"{name} takes no spans ({cause}). Start 'loopwatch serve', or set LOOPWATCH_ENDPOINT."
        )
    if isinstance(transport, HttpTransport) and transport.grpc_port() is None:
        return Line(Level.NOTE, f"{name} answers, but is not Loopwatch itself. Check that it passes spans on.")
    return Line(Level.OK, f"{name} takes spans, {'with this token' if has_token else 'and needs no token'}")
