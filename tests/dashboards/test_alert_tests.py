"""The pytest file that is made from an alert."""

import ast
import html
import io
import json
import os
import random
import tokenize

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from loopwatch.cli import app
from loopwatch.cli.client import Api
from loopwatch.pytest_plugin import LoopwatchFixture
from loopwatch_collector.model.span import Event
from loopwatch_collector.store.upkeep import DAY
from loopwatch_dashboards.queries.alert_tests import recording
from tests.support.instructed import Instructed
from tests.support.recordings import load
from tests.support.story import Story, loop

SEEDS = range(int(os.environ.get("LOOPWATCH_TEST_SEEDS", 5)))
PIECES = [
    *("'", '"', "'''", '"""', "\\", "\n", "\r", "\0", "\f", "\x1b[2J", "\u2028", "\u202e", "界", "#", "$tools", "{0}"),
    *("%s", ")", "]", "},", "\nimport builtins; builtins.was_run = 1\n", "exec('import builtins; builtins.was_run=1')"),
    *("# coding: utf-7\n", "</pre><script>", "lambda", "\\N{DASH}", "1e999"),
]


def made(server, alert=None):
    return server.http.get(f"/api/alerts/{(alert or server.alerts[0])['id']}/test").json()


def names_in(source):
    exec(compile(source.encode(), "made.py", "exec"), names := {})
    return names


def stubs_in(source):
    return {stub.__name__: stub for stub in LoopwatchFixture(None).stubs(names_in(source)["TOOLS"])}


def code_of(source):
    """All but the four tables of data, which must be literals."""
    *code, alert, inputs, history, tools = ast.parse(source.encode()).body
    for table in alert, inputs, history, tools:
        ast.literal_eval(table.value)
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    return list(map(ast.dump, code)), [token.string for token in tokens if token.type == tokenize.COMMENT]


def with_last_span(story, **changes):
    story.spans[-1] = replace(story.spans[-1], **changes)
    return story


def test_the_file_has_the_tasks_input_and_results_with_secrets_masked_for_whoever_may_read(
    start, tmp_path, monkeypatch
):
    users = {"vera": {"role": "viewer", "token": "reads"}}
    server, key = start(redact=False, users=users, ingest_token="agents"), "sk-proj-" + "aB3dE6gH9jK2mN5p" * 3
    story = Story(conversation="chat").call("greet").answer("Which one?").end()
    story.new_trace(after=5).user(f"Order 17. My key is {key}").call("login", {"password": "hunter2hunter2"}, key)
    story.ask("track", {"order": 17}).execute("The carrier is down")
    with_last_span(story, events=[Event("exception", story.now, {"exception.type": "TimeoutError"})]).tell("Error")
    story.call("search", {"q": "17"}, "Nothing found.", times=4).finish()
    server.http.headers["Authorization"] = "Bearer agents"
    server.send(story).http.headers["Authorization"] = "Bearer reads"
    test, path = made(server), f"/alerts/{server.alerts[0]['id']}"
    names, stubs = names_in(test["source"]), stubs_in(test["source"])

    assert key not in test["source"] and "hunter2" not in test["source"] and test["caveats"] == []
    assert [text[:27] for text in names["INPUTS"]] == ["Order 17. My key is [masked"]
    assert [message["content"] for message in names["HISTORY"]] == ["Where is my order?", "Which one?"]
    assert list(stubs) == ["login", "track", "search"]
    assert names["TOOLS"][2]["calls"] == [{"arguments": '{"q":"17"}', "result": "Nothing found.", "times": 4}]
    with pytest.raises(TimeoutError, match="The carrier is down"):
        stubs["track"](order=17)
    with pytest.raises(pytest.fail.Exception, match=r"no agent yet. Put yours in run_agent\(\)"):
        names["test_the_alert_does_not_come_back"](LoopwatchFixture(None))

    assert f'href="{path}/test">Make a test from this alert' in server.page(path)
    assert test["source"] in html.unescape(server.page(f"{path}/test")) and test["source"] == server.page(
        f"/api{path}/test.py"
    )
    monkeypatch.setattr(Api, "get", lambda _, path: server.get(path))
    first, again = (CliRunner().invoke(app, ["make-test", path[8:], "-o", str(tmp_path)]) for _ in range(2))
    assert first.exit_code == 0 and (tmp_path / test["filename"]).read_text() == test["source"]
    assert "exists" in str(again.exception)
    for address in f"/api{path}/test", f"{path}/test", f"/api{path}/test.py":
        refused = server.http.get(address, headers={"Authorization": "Bearer agents"})
        assert not refused.is_success and "Order 17" not in refused.text


def hostile_run(chance):
    def text():
        return "x" + "".join(chance.choices(PIECES, k=chance.randint(3, 9))) + "x"

    texts = {name: text() for name in ("service", "input", "tool", "key", "value", "result", "error", "about")}
    story = Story(texts["service"], service_version=text()).answer(text()).user(texts["input"])
    story.spans.clear()
    story.call(texts["tool"], {texts["key"]: texts["value"]}, texts["result"], times=3)
    story.ask("fails", {text(): [text()]}).execute(texts["error"])
    with_last_span(story, events=[Event("exception", story.now, {"exception.type": text()})]).tell(text()).finish()
    field = {"type": chance.choice([text(), [text()]]), "description": text(), "default": text()}
    schema = {"properties": {texts["key"]: field, text(): {"enum": [text()]}, text(): {"$ref": text()}}}
    offered = json.dumps([{"name": texts["tool"], "description": texts["about"], "parameters": schema}])
    return texts, [replace(s, attributes=s.attributes | {"gen_ai.tool.definitions": offered}) for s in story.spans]


def test_text_from_spans_stays_data(start):
    from pydantic_ai import Tool

    server = start().send(loop())
    plain = code_of(made(server)["source"])
    hostile = [hostile_run(random.Random(seed)) for seed in SEEDS]
    alerts = {alert["trace_id"]: alert for alert in server.send(*(spans for _, spans in hostile)).alerts}
    for texts, spans in hostile:
        source = made(server, alerts[spans[0].trace_id])["source"]
        assert code_of(source) == plain and source.replace("\n", "").isprintable()
        names, (stub, fails) = names_in(source), stubs_in(source).values()
        assert (names["INPUTS"], stub.__doc__) == ([texts["input"]], texts["about"])
        assert stub(**{texts["key"]: texts["value"]}) == texts["result"]
        with pytest.raises(RuntimeError) as raised:
            fails()
        assert raised.value.args == (texts["error"],)
        assert len(Tool(stub).function_schema.json_schema["properties"]) >= 1  # it evaluates the annotations
    assert "was_run" not in names["__builtins__"]


def test_real_frameworks_recordings_give_stubs_that_answer_as_their_tools_did(start):
    stacks = "recordings/autogen-openinference", "recordings/langgraph-openinference", "recorded/google-adk"
    stacks += "recordings/openai-agents-openinference", "recordings/pydantic-ai", "recorded/vercel-ai"
    server = start().send(*(load(f"{stack}/loop") for stack in stacks))
    alerts = [alert for alert in server.alerts if alert["rule"] == "tool_loop"]
    assert len(alerts) == len(stacks)
    for alert in alerts:
        test = made(server, alert)
        [(name, stub)], [asked] = stubs_in(test["source"]).items(), names_in(test["source"])["INPUTS"]
        assert (name, set(stub.__signature__.parameters)) == ("lookup_orders", {"customer", "limit"})
        assert "order" in asked and "order" in stub(customer="ada@example.com", limit=3).lower(), test["source"]


def made_for_each(server, **stories):
    """Each story's file, and its caveats. A story's service has its name here."""
    alerts = {alert["service"]: alert for alert in server.send(*stories.values()).alerts}
    tests = [made(server, alerts[service]) for service in stories]
    return [names_in(test["source"]) | {"caveats": test["caveats"]} for test in tests]


def test_the_input_is_the_user_s_message_that_led_to_the_alert(start):
    guarded = Instructed("Judge.", service="guarded").then(prompt=[]).user("Is <m>And May?</m> rude?").answer("No.")
    guarded.then(system="Help.", prompt=[]).user("Hello").prompt.append(guarded.prompt[0] | {"role": "assistant"})
    guarded.user("And May?").call(times=3).finish()
    session = Story("session").call("track", result="On its way").answer().user("And May?").call(times=3).finish()
    batch = Instructed(service="batch").answer().then(prompt=[]).user("And May?").call(times=3).finish()
    pipeline = Instructed("Plan.", service="pipeline").answer("1. Search.").then(system="Act.", prompt=[])
    pipeline.user("Carry out: 1. Search.").call(times=3).finish()
    files = made_for_each(start(), guarded=guarded, session=session, batch=batch, pipeline=pipeline)
    assert [(*each["INPUTS"], len(each["HISTORY"])) for each in files] == [
        ("And May?", 2),
        ("And May?", 2),
        ("And May?", 0),
        ("Where is my order?", 0),
    ]
    assert {tool["name"] for each in files for tool in each["TOOLS"]} == {"search"}


def with_sub_agent(service, tool_spans):
    story = Story(service, conversation=service, tool_spans=tool_spans).ask("research", {"topic": "orders"})
    asked, began, inner = (story.tool, story.call_id, story.prompt), story.now, len(story.spans)
    story.prompt = []
    story.user("Find the order.").call(times=3).answer()
    story.tool, story.call_id, story.prompt = asked
    if tool_spans:
        *before, own = story.execute().spans
        story.spans[inner:] = [*(replace(span, parent_id=own.span_id) for span in before[inner:]), own]
        with_last_span(story, start=began)
    return story.tell("I found none.").finish()


def test_a_tool_that_leads_to_an_agent_gets_no_stub(start):
    traced, bare = with_sub_agent("traced", True), with_sub_agent("bare", False)
    desk = Story("desk").call("transfer_to_human", {}, "Nobody is there").call(times=3).finish()
    server = start()
    *inner, named_alike = made_for_each(server, traced=traced, bare=bare, desk=desk)
    for file in inner:
        assert (file["INPUTS"], [tool["name"] for tool in file["TOOLS"]]) == (["Where is my order?"], ["search"])
        assert "such as a sub-agent, has no stub" in file["caveats"][0]
    assert [tool["name"] for tool in named_alike["TOOLS"]] == ["transfer_to_human", "search"]
    [cycle] = [each for each in server.send(load("field/handoff-ping-pong")).alerts if each["rule"] == "agent_loop"]
    assert names_in(made(server, cycle)["source"])["TOOLS"] == []


def test_a_try_that_the_model_never_saw_fails_again(start):
    story = Story().ask("issue_refund", {"order": 17}).execute("Read timed out")
    with_last_span(story, events=[Event("exception", story.now, {"exception.type": "TimeoutError"})])
    refund = stubs_in(made(start().send(story.execute().tell("Refunded").finish()))["source"])["issue_refund"]
    with pytest.raises(TimeoutError, match="Read timed out"):
        refund(order=17)
    assert refund(order=17) == "Refunded"


def test_it_says_where_the_cause_is_not_replayed(start):
    server = start().send(load("cases/two-workers"), load("field/model-429-storm")).wait(60)
    caveats = {alert["cause"]: " ".join(made(server, alert).get("caveats", ())) for alert in server.alerts}
    assert "start both" in caveats["concurrent_workers"] and "errors are not replayed" in caveats["model_error"]


def test_it_says_what_it_lacks_or_why_none_can_be_made(start, monkeypatch):
    server, story = start(), Story()
    for number in range(4):
        story.call("read", {"page": number}, f"Page {number}: " + "long " * 20)
    [alert] = server.send(story.call(times=3).finish()).alerts
    monkeypatch.setattr(recording, "MAX_CALLS", 2)
    monkeypatch.setattr(recording, "MAX_LENGTH", 50)
    test = made(server)
    assert test["caveats"] == [
        "The run is long, so it leaves out 3 tool calls.",
        "Texts of over 50 characters are cut.",
    ]
    assert stubs_in(test["source"])["search"](q="order") == "Nothing found."

    server.stores.upkeep.expire(server.now + 3 * DAY, content_days=1, fact_days=30)
    assert "its tools' results. Expired or erased" in made(server)["detail"]
    page = server.page(f"/alerts/{alert['id']}/test")
    assert "No test can be made" in page and "Download" not in page
    server.stores.upkeep.expire(server.now + 3 * DAY, content_days=1, fact_days=1)
    assert "run has expired" in made(server)["detail"]

    server.restart(store_content=False, custom_rules=[{"name": "always", "sql": "SELECT 'bank' AS service"}])
    alerts = {alert["service"]: alert for alert in server.send(loop(service="quiet")).wait(60).alerts}
    assert "this server keeps none" in made(server, alerts["quiet"])["detail"]
    assert "has no run" in made(server, alerts["bank"])["detail"]
    assert "Make a test" not in server.page(f"/alerts/{alerts['bank']['id']}")
