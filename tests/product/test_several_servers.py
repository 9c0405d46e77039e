"""Real servers, started with the same command, on one ClickHouse database."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.clickhouse_front import running_front
from tests.support.servers import Server, eventually
from tests.support.story import loop


def judges(server):
    return "loopwatch_engine_active 1.0" in server.http.get("/metrics").text


@pytest.mark.slow
def test_one_server_sends_and_another_takes_over_after_a_pause_a_kill_or_a_stop(tmp_path, receiver):
    sent = []

    def send_to(*servers):
        for server in servers:
            sent.append(f"service-{len(sent)}")
            server.send(loop(service=sent[-1])).raise_for_status()

    def assert_each_told_once(server):
        eventually(lambda: len(receiver.alerts) >= len(sent))
        eventually(lambda: f'"sent":{len(sent)},' in server.http.get("/api/channels").text)
        assert sorted(alert["service"] for alert in receiver.alerts) == sent

    with ExitStack() as closing:
        url = closing.enter_context(running_front(tmp_path / "store"))
        variables = {"LOOPWATCH_CLICKHOUSE_URL": url, "LOOPWATCH_WEBHOOK_URL": receiver.url}
        servers = [Server(tmp_path / name, quick_lease=True, **variables) for name in "ab"]
        with ThreadPoolExecutor() as at_once:
            list(at_once.map(closing.enter_context, servers))
        [first] = eventually(lambda: list(filter(judges, servers)))
        [second] = set(servers) - {first}
        send_to(first, second)
        assert_each_told_once(second)
        assert [server.get("/healthz")["problems"] for server in servers] == [[], []]
        asking = {"service": sent[0], "known": second.get("/v1/orders", service=sent[0])["version"], "wait": 30}
        eventually(lambda: first.http.post(f"/api/services/{sent[0]}/pause").is_success)
        assert [order["kind"] for order in second.get("/v1/orders", **asking)["orders"]] == ["pause"]

        first.process.send_signal(signal.SIGSTOP)
        send_to(second)
        assert_each_told_once(second)
        first.process.send_signal(signal.SIGCONT)
        send_to(first)
        assert_each_told_once(first)
        assert judges(second) and not judges(first)

        receiver.status = 503  # so that the kill finds an alert owed, and spans not yet judged
        tried = len(receiver.requests)
        send_to(second)
        eventually(lambda: len(receiver.requests) > tried)
        send_to(second)
        second.kill()
        receiver.status = 200
        send_to(first)
        assert_each_told_once(first)
        assert first.get("/api/status")["engine"]["in_this_process"]

        assert first.stop() == 0
        assert judges(second.start())
        send_to(second)
        assert_each_told_once(second)
