"""Search, the list of runs and the tools' figures, through the API."""

import pytest

from tests.support.recordings import load
from tests.support.story import Story, loop

DAY = 86_400
WITHOUT_IDS = "recorded/smolagents/loop", "recordings/openai-agents-openinference/loop"


def hits(server, text):
    return [(hit["kind"], hit["id"]) for hit in server.get("/api/search", q=text)["hits"]]


def runs(server, **query):
    return [row["trace_id"] for row in server.get("/api/traces", **query)["traces"]]


def spellings(whole):
    start, end = whole[:9], whole[-4:]
    return whole, f" {whole.upper()}\n", start, f"{start}…", f"`{start.upper()}...{end}`", f"{start} {whole[9:]}"


def test_each_id_is_found_however_it_is_pasted_and_however_old(start):
    story = loop(conversation="Thread_8f3a61c2d4", user="Zoë.Müller@example.com")
    server = start().send(story, Story().call("other").finish()).wait(3 * DAY)
    [alert] = server.get("/api/alerts", range="7d")["alerts"]
    ids = {
        "trace": story.trace_id,
        "call": story.call_id,
        "conversation": "Thread_8f3a61c2d4",
        "user": "Zoë.Müller@example.com",
        "alert": alert["id"],
        "problem": alert["problem_id"],
    }
    for kind, whole in ids.items():
        for text in spellings(whole) if kind == "call" else spellings(whole)[4:5]:
            assert hits(server, text) == [(kind, whole)], text
        server.page(server.http.get("/search", params={"q": whole}).headers["location"])
    for box, kind in ("call_id", "trace"), ("call_id", "call"), ("conversation", "conversation"), ("user", "user"):
        text = spellings(ids[kind])[4]
        assert runs(server, range="7d", **{box: text}) == [story.trace_id]
        assert runs(server, **{box: text}) == []
        assert "from all stored data" in server.http.get("/traces", params={box: text}).text


def test_a_whole_match_hides_partial_ones_and_odd_text_finds_nothing(start):
    one = Story(user="customer-1").call("get_order").finish()
    ten = Story(user="customer-10").call("get_order_lines").finish()
    server = start().send(one).send(ten)
    assert hits(server, "CUSTOMER-1") == [("user", "customer-1")]
    assert hits(server, "customer") == [("user", "customer-10"), ("user", "customer-1")]
    assert hits(server, "get_order") == hits(server, "ORDER") == [("tool", "get_order"), ("tool", "get_order_lines")]
    assert runs(server, user="customer-1") == runs(server, tool="get_order") == [one.trace_id]
    assert runs(server, tool=" Lines") == [ten.trace_id]
    assert runs(server, tool="order") == [ten.trace_id, one.trace_id]
    for text in " ", "…", "cust", "get%order", "\\":
        assert hits(server, text) == [], text
    assert runs(server, user="nobody") == runs(server, tool="…") == runs(server, call_id="nothing") == []
    assert server.get("/api/search", q="customer", limit=1)["more"]
    assert server.http.get("/api/search", params={"q": "x" * 501}).status_code == 400


@pytest.mark.parametrize("name", WITHOUT_IDS)
def test_a_call_id_that_no_tool_span_carries_is_found_also_in_older_totals(start, name):
    server = start().send(load(name))
    [trace_id] = runs(server)
    tool = server.get("/api/tools")["tools"][0]["tool"]
    call = server.get("/api/tools/calls", tool=tool)["calls"][1]
    call_id = server.get(f"/api/traces/{call['trace_id']}/spans/{call['span_id']}")["tool"]["call_id"]
    assert call["call_id"] == call_id

    def check(text):
        path = f"/traces/{call['trace_id']}?span={call['span_id']}"
        assert server.http.get("/search", params={"q": text}).headers["location"] == path
        assert path in server.page(f"/traces?call_id={text}")

    check(f"{call_id[:16]}…")
    server.stores.database.command("ALTER TABLE calls UPDATE call_id = '' WHERE true SETTINGS mutations_sync = 2")
    check(call_id)
    assert runs(server) == [trace_id]


def test_a_split_run_is_one_row_with_its_sums_and_lists_sort_and_page_by_runs(start):
    split = Story(parent=False).call("get", error="down").call(times=19).finish()
    others = [Story().call().finish() for _ in range(52)]
    server = start().send(split).send(*others)
    for sort in "cost", "calls", "duration":
        assert runs(server, sort=sort)[0] == split.spans[0].trace_id
    listed = runs(server) + runs(server, page=2)
    assert listed[-1] == split.spans[0].trace_id
    assert sorted(listed[:-1]) == sorted(story.trace_id for story in others)

    [row] = server.get("/api/traces", tool="get", alert="tool_loop", error=True)["traces"]
    assert row["trace_ids"] == [span.trace_id for span in split.spans]
    assert (row["llm_calls"], row["tool_calls"], row["errors"], row["input_tokens"]) == (21, 20, 1, 21_000)
    assert (row["cost_usd"], row["duration_ms"]) == (0.00378, 20_490)
    assert runs(server, call_id=split.call_id) == [split.spans[-2].trace_id]


def test_tools_sort_by_each_column_and_unknown_arguments_give_no_repeat_rate(start):
    blind = Story()
    blind.tool, blind.call_id = "blind", ""
    busy = Story().call("busy", times=4)
    for number in range(4):
        busy.call("busy", {"n": number}, error="down" if number < 2 else None)
    stories = busy, Story().call("flaky", error="down"), Story().call("stuck", times=3), blind.execute().execute()
    server = start().send(*(story.end() for story in stories))

    def column(sort):
        return [(row["tool"], row[sort]) for row in server.get("/api/tools", sort=sort)["tools"]]

    assert column("error_rate")[:2] == [("flaky", 1), ("busy", 0.25)]
    assert column("errors")[:2] == [("busy", 2), ("flaky", 1)]
    assert column("repeat_rate") == [("stuck", pytest.approx(2 / 3)), ("busy", 0.375), ("flaky", 0), ("blind", None)]
    assert [tool for tool, _ in column("tool")] == ["blind", "busy", "flaky", "stuck"]
    for sort in "calls", "repeats", "prevented", "p50_ms", "p95_ms":
        values = [value for _, value in column(sort)]
        assert values == sorted(values, reverse=True)
    for only, flag, count in ("failures", "failed", 2), ("repeats", "repeated", 3):
        assert [call[flag] for call in server.get("/api/tools/calls", tool="busy", only=only)["calls"]] == [
            True
        ] * count
