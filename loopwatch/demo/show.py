"""Runs the demo."""

import asyncio
import os
import queue
import socket
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import loopwatch
from loopwatch.config.loading import load_settings
from loopwatch.config.settings import Settings
from loopwatch.demo.agents import run_agent, run_team
from loopwatch.demo.broken_cache import invent_deploy
from loopwatch.demo.history import invent_history
from loopwatch.demo.local_server import json_server
from loopwatch.demo.scripted_model import scripted_model
from loopwatch.errors import UserError
from loopwatch.server.listening import running
from loopwatch.server.process import stop_on_signals, wait_for_signal
from loopwatch.terminal import escape_controls
from loopwatch_alerts.model.amounts import dollars
from loopwatch_alerts.notify.channels.settings import ChannelSettings
from loopwatch_alerts.store.stores import Stores

ALERT_TIMEOUT = 30  # seconds
RUNS = (
    ("healthy", "A healthy agent", None),
    ("loop", "An agent that loops", "tool_loop"),
    ("duplicate", "An agent that refunds twice", "duplicate_id"),
)


def run_demo(port: int | None, once: bool) -> None:
    slack = {name: each for name, each in load_settings().all_channels.items() if each.type in ("slack", "slack_app")}
    _isolate_environment()
    received: queue.Queue[Any] = queue.Queue()
    regressions: queue.Queue[Any] = queue.Queue()  # found as the server starts, and shown in their turn

    def on_webhook(path: str, body: Any) -> None:
        for alert in body["alerts"]:
            if alert["rule"] == "cost_regression":
                regressions.put(alert)
            else:
                _print_alert(alert, with_link=not once)
                received.put(alert)

    def invent(stores: Stores) -> None:
        now = time.time()
        if not once:
            invent_history(stores, now)
        invent_deploy(stores, now)

    with ExitStack() as closing:
        stop_on_signals()
        folder = closing.enter_context(tempfile.TemporaryDirectory(prefix="loopwatch-demo-"))
        model_url = closing.enter_context(scripted_model())
        webhook = ChannelSettings.model_validate(
            {"type": "webhook", "url": closing.enter_context(json_server(on_webhook))}
        )
        channels = slack | {"demo-webhook": webhook}
        where = {"port": _default_or_free_port() if port is None else port, "grpc_port": 0, "data": Path(folder)}
        settings = Settings.model_validate({**where, "channels": channels, "rules": {"cost_per_trace": {"stop": True}}})
        print("Starting Loopwatch and a scripted model…")
        service = closing.enter_context(running(settings, prepare=invent))
        url = service.alerting.base_url

        provider: Any = loopwatch.instrument("support-agent", endpoint=url)
        closing.callback(provider.shutdown)
        for name, title, rule in RUNS:
            print(f"\n{title}:")
            answer = asyncio.run(run_agent(model_url, name))
            if rule:
                _await_alert(received, rule)
            else:
                print(f"  answered: {answer}")
        print("\nA guarded agent that reads too much, under a cost rule with 'stop: true':")
        answer = asyncio.run(run_agent(model_url, "costly", with_guard=True))
        _await_alert(received, "cost_per_trace")
        print(f"  answered: {answer}")
        print("\nA deploy that breaks the prompt cache, in invented runs of the last half hour:")
        _print_alert(_await_alert(regressions, "cost_regression"), with_link=not once)
        print("\nA team that talks in circles:")
        asyncio.run(run_team(model_url))
        _await_alert(received, "agent_loop")
        print("\nThe looping agent again, with the guard:")
        print(f"  answered: {asyncio.run(run_agent(model_url, 'loop', with_guard=True))}")
        provider.force_flush()
        _await_deliveries(service.stores, list(slack))

        print(f"\nDashboard: {url}" + (" (run without --once to keep it open)" if once else ""))
        if not once:
            print("It also holds a day of invented runs. Press Ctrl-C to stop; the demo's data is then deleted.")
            wait_for_signal()


def _isolate_environment() -> None:
    """Keeps the demo's spans away from the user's own exporter settings and proxy."""
    for name in [name for name in os.environ if name.startswith(("OTEL_", "OPENINFERENCE_"))]:
        del os.environ[name]
    for name in ("LOOPWATCH_CONTENT", "LOOPWATCH_HASH_KEY", "LOOPWATCH_INGEST_TOKEN"):
        os.environ.pop(name, None)
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, (bypassed, "127.0.0.1")))


def _default_or_free_port() -> int:
    usual = Settings().port
    try:
        socket.create_server(("127.0.0.1", usual)).close()
    except OSError:
        return 0
    return usual


def _print_alert(alert: dict[str, Any], with_link: bool) -> None:
    lines = [
        f"ALERT {alert['rule']}: {alert['summary']}",
        alert["cause"] and f"cause: {alert['cause']}",
        f"fix:   {alert['advice']}",
        alert["cost_usd"] and f"cost:  {dollars(alert['cost_usd'])} so far",
        with_link and f"see:   {alert['url']}",
    ]
    print("\n".join(f"  {escape_controls(line)}" for line in lines if line))


def _await_alert(received: queue.Queue[Any], rule: str) -> Any:
    try:
        while (alert := received.get(timeout=ALERT_TIMEOUT))["rule"] != rule:
            pass
        return alert
    except queue.Empty:
        raise UserError(f"no {rule} alert arrived within {ALERT_TIMEOUT} s") from None


def _await_deliveries(stores: Stores, channels: list[str]) -> None:
    deadline = time.monotonic() + ALERT_TIMEOUT
    for name in channels:
        while undelivered := stores.deliveries.in_state(name, "pending", "failed"):
            if any(delivery.state == "failed" for delivery in undelivered) or time.monotonic() > deadline:
                raise UserError(
                    f"channel '{name}' did not take the alerts: {max(delivery.error for delivery in undelivered)}"
                )
            time.sleep(0.2)
        print(f"\nThe alerts were also posted to Slack ({name}).")
