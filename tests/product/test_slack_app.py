"""A Slack app, from real servers and agents in other processes to Slack's stand-in and back."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.product.test_obeying import FINISHED, STOPPED, each_of, worker
from tests.support.clickhouse_front import running_front
from tests.support.servers import Server, eventually, loopwatch
from tests.support.story import loop

pytestmark = pytest.mark.slow


def test_a_looping_agent_is_stopped_from_its_message(tmp_path, slack, model):
    with Server(tmp_path, **slack.variables) as server, worker(server, "frameworks") as shop:
        slack.is_invited = False
        assert "the app is not in #alerts" in loopwatch("channels", "test", "--url", server.url).stdout
        slack.is_invited = True
        looping, healthy = (each_of(["autogen"], model, scenario) for scenario in ("loop", "healthy"))
        shop.tell("start", runs=looping | healthy)
        [message] = eventually(lambda: slack.posts)
        assert message.title == "Tool loop in shop"
        with shop.hearing():
            slack.deliver(slack.press_of(message, "Stop this run"))
        assert shop.tell("release") == dict.fromkeys(looping, STOPPED) | dict.fromkeys(healthy, FINISHED)
        eventually(lambda: message.facts.get("Run") == "Stopped by ana in Slack")
        assert "Stop this run" not in message.buttons and list(slack.messages.values()) == [message]
        assert server.stop() == 0
    assert "S3cr3t" not in server.log and "ticket" not in server.log


def test_after_a_takeover_the_same_message_is_updated_and_its_buttons_work(tmp_path, slack):
    with ExitStack() as closing:
        url = closing.enter_context(running_front(tmp_path / "store"))
        variables = {"LOOPWATCH_CLICKHOUSE_URL": url} | slack.variables
        servers = [Server(tmp_path / name, quick_lease=True, **variables) for name in "ab"]
        with ThreadPoolExecutor() as at_once:
            list(at_once.map(closing.enter_context, servers))
        [leader] = eventually(lambda: [server for server in servers if "listening to its buttons" in server.log])
        [other] = set(servers) - {leader}
        other.send(loop())
        [message] = eventually(lambda: slack.posts)
        other.http.post(f"/api/problems/{other.alerts()[0]['problem_id']}/acknowledge").raise_for_status()
        eventually(lambda: message.facts["Status"] == "Acknowledged by the admin")
        assert len(slack.sockets) == 1

        leader.kill()
        other.send(loop())
        eventually(lambda: message.facts["Alerts"] == "2" and "listening to its buttons" in other.log)
        slack.deliver(slack.press_of(message, "Resolve"))
        eventually(lambda: message.facts["Status"] == "Resolved by ana in Slack")
        assert list(slack.messages.values()) == [message]
