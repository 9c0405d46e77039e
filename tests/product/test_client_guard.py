"""`instrument(guard=True)` at the real OpenAI and Anthropic clients, and under frameworks. No server takes part."""

import asyncio
import inspect
import itertools
import json
import logging
import pickle
import random
import uuid
from contextlib import nullcontext
from unittest.mock import Mock

import openai
import pytest
from opentelemetry.sdk.trace import TracerProvider
from pydantic import BaseModel

from loopwatch import Guard, RunStopped
from loopwatch.guard.clients import runs
from loopwatch.guard.clients.switch import guard_clients
from tests.support import agents
from tests.support.bare_loops import WAYS, BareLoop, no_orders
from tests.support.scripted_model import FINAL_TEXT
from tests.support.task_model import TaskModel

KEPT_CALLING = "Stopped by Loopwatch: the model kept calling lookup_orders after it was told that this gets nowhere."
EVERY_WAY = [(api, way, is_async) for api, ways in WAYS.items() for way in ways for is_async in (False, True)]
tracer = TracerProvider().get_tracer("app")


@pytest.fixture(autouse=True)
def guarded():
    guard_clients(True)
    yield
    guard_clients(False)


@pytest.fixture
def llm():
    with TaskModel() as model:
        yield model


def run(llm, task, *way, **options):
    return asyncio.run(BareLoop(llm.url, *way, **options).run(task))


@pytest.mark.parametrize("way", EVERY_WAY, ids=str)
def test_a_looping_model_is_told_and_then_answered_for(llm, way):
    assert run(llm, "loop task 1", *way) == KEPT_CALLING
    assert (len(llm.requests["loop task 1"]), llm.told("loop task 1")) == (4, [4])


@pytest.mark.parametrize("way", EVERY_WAY, ids=str)
def test_a_healthy_run_sends_the_same_requests_and_gets_the_same_replies(way):
    def seen(guard):
        guard_clients(guard)
        with TaskModel() as llm:
            loop = BareLoop(llm.url, *way)

            async def chat():
                return [await loop.run(task) for task in ("healthy task 1", "text task 2", "parallel task 3")]

            assert asyncio.run(chat()) == [FINAL_TEXT] * 3
            return llm.requests, [(type(reply), reply.model_dump(warnings=False)) for reply in loop.replies]

    assert seen(True) == seen(False)


def test_it_is_off_by_default_and_has_a_variable(llm, monkeypatch):
    monkeypatch.setattr("loopwatch.guard.clients.switch._given", None)
    guard_clients(None)
    assert run(llm, "five task 1") == FINAL_TEXT
    monkeypatch.setattr("loopwatch.guard.clients.switch._given", None)
    monkeypatch.setenv("LOOPWATCH_GUARD", "1")
    guard_clients(None)
    assert run(llm, "five task 2") == KEPT_CALLING


def test_a_model_that_heeds_the_notice_finishes_and_its_history_has_none(llm):
    loop = BareLoop(llm.url)
    assert asyncio.run(loop.run("heeds task 1")) == FINAL_TEXT
    assert llm.told("heeds task 1") == [4] and "Loopwatch" not in str(loop.history)


def test_a_cycle_is_a_loop_and_polling_that_brings_news_is_none(llm):
    assert run(llm, "cycle task 1") == KEPT_CALLING
    stages = iter(["queued", "packed", "shipped", "in town", "delivered"])
    assert run(llm, "five task 2", tool=lambda **_: next(stages)) == FINAL_TEXT and not llm.told("five task 2")


def test_a_frameworks_own_warning_in_one_result_ends_no_loop_but_news_after_the_notice_does(llm):
    results = iter(["none"] * 3 + ["none. You have called this four times."] + ["none"] * 9)
    assert run(llm, "loop task 1", tool=lambda **_: next(results)) == KEPT_CALLING
    assert len(llm.requests["loop task 1"]) == 5
    results = iter(["none"] * 3 + ["one order", "two orders"])
    assert run(llm, "five task 2", tool=lambda **_: next(results)) == FINAL_TEXT


@pytest.mark.parametrize("guard", [{"observe": True}, {"ignore": ["lookup_orders"]}, {"polls": ["lookup_orders"]}])
def test_the_guards_settings_hold(llm, guard):
    guard_clients(Guard(**guard))
    assert (run(llm, "five task 1"), llm.told("five task 1")) == (FINAL_TEXT, [])


@pytest.mark.parametrize("counts_ids", [False, True])
@pytest.mark.parametrize("in_one_trace", [False, True])
def test_neighbours_go_on_however_their_turns_interleave(counts_ids, in_one_trace):
    order = random.Random(7)

    async def slowly(**given):
        await asyncio.sleep(order.random() / 100)
        return no_orders(**given)

    async def together(llm, tasks):
        return await asyncio.gather(*(BareLoop(llm.url, is_async=True, tool=slowly).run(task) for task in tasks))

    tasks = [f"{script} task {number}" for number in range(6) for script in ("loop", "healthy")]
    with TaskModel(counts_ids) as llm, tracer.start_as_current_span("batch") if in_one_trace else nullcontext():
        assert asyncio.run(together(llm, tasks)) == [KEPT_CALLING, FINAL_TEXT] * 6
    assert [len(llm.requests[task]) for task in tasks] == [4, 5] * 6


def test_the_same_task_for_two_users_with_the_same_call_ids_is_two_runs(llm):
    guard_clients(Guard(max_model_calls=5))

    async def twins():
        loops = [BareLoop(llm.url), BareLoop(llm.url)]
        for turn in range(5):
            for loop in loops:
                del llm.requests["healthy task 1"][turn:]  # as a cache would answer
                answer = await loop.run("" if turn else "healthy task 1", turns=1)
                assert answer == (FINAL_TEXT if turn == 4 else None)

    asyncio.run(twins())


def test_a_history_that_is_trimmed_is_still_one_run(llm):
    async def trimming(loop):
        answer = await loop.run("loop task 1", turns=1)
        while answer is None and len(loop.replies) < 20:
            del loop.history[1:-2]
            answer = await loop.run("", turns=1)
        return answer

    assert asyncio.run(trimming(BareLoop(llm.url))) == KEPT_CALLING


@pytest.mark.parametrize("counts_ids", [False, True])
@pytest.mark.parametrize(("note", "answer"), [("Step {} of 99", KEPT_CALLING), ("You are at row {}", FINAL_TEXT)])
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_note_on_each_turn_is_news_unless_it_only_counts(counts_ids, note, answer, is_kept):
    async def with_notes(loop):
        ended = await loop.run("five task 1", turns=1)
        while ended is None:
            ended = await loop.run(note.format(len(loop.replies)), turns=1)
            if not is_kept:
                del loop.history[-3]
        return ended

    with TaskModel(counts_ids) as llm:
        assert asyncio.run(with_notes(BareLoop(llm.url))) == answer


def test_a_prefilled_answer_stays_last_and_hides_no_loop(llm):
    async def prefilled(loop):
        ended = await loop.run("loop task 1", turns=1)
        while ended is None:
            loop.history.append({"role": "assistant", "content": "I"})
            ended = await loop.run("", turns=1)
            loop.history.remove({"role": "assistant", "content": "I"})
        return ended

    assert (asyncio.run(prefilled(BareLoop(llm.url, "messages"))), llm.told("loop task 1")) == (KEPT_CALLING, [4])
    assert llm.requests["loop task 1"][-1]["messages"][-1]["content"] == "I"


@pytest.mark.parametrize("is_appended", [False, True])
@pytest.mark.parametrize(("query", "ending"), [("ada", "kept calling search"), ("page {}", "budget of 8")])
def test_calls_in_text_are_one_run_and_can_be_a_loop(llm, is_appended, query, ending):
    guard_clients(Guard(max_model_calls=8))
    client, messages = BareLoop(llm.url).client, [{"role": "user", "content": "text task 1"}]
    for turn in range(20):
        answer = client.chat.completions.create(model="m", messages=messages).choices[0].message.content
        if answer != FINAL_TEXT:
            break
        action = f'Thought: try {turn}.\nAction: search\nAction Input: {{"query": "{query.format(turn)}"}}'
        result = f"Observation {turn}: no match for {query.format(turn)} (request id {uuid.uuid4()})"
        said = [("assistant", f"{action}\n{result}")] if is_appended else [("assistant", action), ("user", result)]
        messages += [{"role": role, "content": content} for role, content in said]
    assert ending in answer


def test_samples_from_one_history_are_no_loop():
    with TaskModel(counts_ids=True) as llm:
        asyncio.run((loop := BareLoop(llm.url)).run("loop task 1", turns=1))
        replies = [loop.client.chat.completions.create(model="m", messages=loop.history) for _ in range(10)]
    assert all(reply.choices[0].message.tool_calls for reply in replies) and not llm.told("loop task 1")


def test_workers_that_take_turns_each_tell_the_model_before_they_stop_it(llm, monkeypatch):
    workers, loop = itertools.cycle([runs.ClientGuard(Guard()) for _ in range(3)]), BareLoop(llm.url)

    async def in_turns():
        for turn in range(20):
            monkeypatch.setattr("loopwatch.guard.clients.calling.in_force", next(workers))
            if answer := await loop.run("" if turn else "loop task 1", turns=1):
                return answer
        return None

    assert (asyncio.run(in_turns()), llm.told("loop task 1")) == (KEPT_CALLING, [4, 5, 6])


def test_a_request_that_is_tried_again_counts_its_calls_once(llm):
    async def with_failures(loop):
        await loop.run("loop task 1", turns=2)
        for _ in range(3):
            llm.failures = 1
            with pytest.raises(openai.InternalServerError):
                await loop.run("")
        return await loop.run("")

    assert (asyncio.run(with_failures(BareLoop(llm.url))), llm.told("loop task 1")) == (KEPT_CALLING, [4])


@pytest.mark.parametrize("is_streamed", [False, True])
def test_anthropics_tool_runner_is_guarded_though_it_sends_no_history(llm, is_streamed):
    import anthropic

    @anthropic.beta_tool
    def lookup_orders(customer: str, limit: int) -> str:
        """Lists a customer's orders."""
        return no_orders(customer, limit)

    def last_words(task):
        given = {"model": "m", "max_tokens": 100, "messages": [{"role": "user", "content": task}]}
        runner = client.beta.messages.tool_runner(**given, tools=[lookup_orders], stream=is_streamed)
        return runner.until_done().content[0].text

    client = BareLoop(llm.url, "messages").client
    assert [last_words(f"{script} task 1") for script in ("loop", "endless")] == [KEPT_CALLING, FINAL_TEXT]
    assert llm.told("loop task 1") == [4] and len(llm.requests["loop task 1"][2]["messages"]) == 1


def test_a_thread_whose_first_request_was_refused_is_created_by_its_next(llm):
    loop = BareLoop(llm.url, "messages", "thread", system="Be brief.")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Guard, "begin_turn", Mock(side_effect=RunStopped("Paused.")))
        assert asyncio.run(loop.run("text task 1")) == "Paused."
    del loop.options["system"]
    assert asyncio.run(loop.run("text task 2")) == FINAL_TEXT
    [sent] = llm.requests["text task 2"]
    assert (sent["thread"], sent["system"], len(sent["messages"])) == ({"type": "create"}, "Be brief.", 2)


@pytest.mark.parametrize(
    "way", [("chat",), ("messages",), ("messages", "thread"), ("responses",), ("responses", "stored")], ids=str
)
def test_the_users_next_message_goes_on_after_a_stop(llm, way):
    loop = BareLoop(llm.url, *way)

    async def chat():
        return [await loop.run(task) for task in ("loop task 1", "healthy task 2")]

    assert asyncio.run(chat()) == [KEPT_CALLING, FINAL_TEXT]
    if "stored" in way:  # the provider has never seen the last result
        assert [item.get("type") for item in llm.requests["healthy task 2"][0]["input"]] == [
            "function_call_output",
            None,
        ]
    if "thread" in way:
        result, message = llm.requests["healthy task 2"][0]["messages"]
        assert (result["content"][0]["type"], message["content"]) == ("tool_result", "healthy task 2")


@pytest.mark.parametrize(
    "way",
    [("chat",), ("responses", "stream"), ("responses", "stored"), ("messages", "helper"), ("messages", "thread")],
    ids=str,
)
@pytest.mark.parametrize("limit", [{"max_model_calls": 3}, {"max_tokens": 3000}, {"max_usd": 0.0005}], ids=str)
def test_a_run_over_its_budget_ends_and_the_next_has_its_own(llm, way, limit):
    guard_clients(Guard(**limit))
    for task in "endless task 1", "endless task 2":
        assert "budget" in run(llm, task, *way) and len(llm.requests[task]) == 3


@pytest.mark.parametrize("note", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_next_message_goes_on_after_a_stop_whose_answer_was_not_kept(llm, note):
    loop = BareLoop(llm.url)
    assert asyncio.run(loop.run("loop task 1")) == KEPT_CALLING
    loop.history[-1:] = [{"role": "user", "content": "healthy task 2"}, *note]
    assert asyncio.run(loop.run("")) == FINAL_TEXT


def test_a_stored_conversation_gets_the_result_that_a_stop_kept_from_it(llm):
    client = BareLoop(llm.url).client

    def ask(*items):
        return client.responses.create(model="m", conversation="conv_1", input=list(items))

    guard_clients(Guard(max_model_calls=1))
    [call] = ask({"role": "user", "content": "loop task 1"}).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "none"}
    assert "budget" in ask(result).output_text
    for task in "text task 2", "text task 3":
        ask({"role": "user", "content": task})
    assert [llm.requests[task][0]["input"][:-1] for task in ("text task 2", "text task 3")] == [[result], []]


@pytest.mark.parametrize("in_one_trace", [False, True])
def test_a_user_who_keeps_saying_next_is_no_loop(llm, in_one_trace):
    async def chat(loop):
        for _ in range(15):
            llm.requests["five task 1"][:] = [{}] * 4  # one call, and then an answer
            assert await loop.run("five task 1") == FINAL_TEXT and not llm.told("five task 1")

    with tracer.start_as_current_span("session") if in_one_trace else nullcontext():
        asyncio.run(chat(BareLoop(llm.url)))


def test_each_message_of_a_long_chat_has_its_own_budget(llm):
    guard_clients(Guard(max_model_calls=2))
    loop = BareLoop(llm.url)

    async def chat():
        return {await loop.run(f"text task {number % 2}") for number in range(12)}

    assert asyncio.run(chat()) == {FINAL_TEXT} and not any(map(llm.told, list(llm.requests)))


def test_prompts_that_are_written_anew_are_one_run_within_a_trace_and_never_a_circle(llm):
    guard_clients(Guard(max_model_calls=12))
    assert {run(llm, "text task 1") for _ in range(13)} == {FINAL_TEXT}
    with tracer.start_as_current_span("job"):
        answers = [run(llm, "text task 1") for _ in range(13)]
    assert answers[:12] == [FINAL_TEXT] * 12 and "budget" in answers[12] and not llm.told("text task 1")


def test_a_run_that_a_cache_gives_the_ids_of_a_stopped_one_is_its_own(llm):
    guard_clients(Guard(max_model_calls=3))
    for _ in range(6):
        llm.requests.clear()
        assert "budget" in run(llm, "endless task 1") and len(llm.requests["endless task 1"]) == 3


def test_the_next_agent_in_a_trace_goes_on_after_one_was_stopped(llm):
    with tracer.start_as_current_span("batch"):
        answers = [run(llm, f"{script} task {at}") for at, script in enumerate(["text", "text", "loop", "healthy"])]
    assert answers == [FINAL_TEXT, FINAL_TEXT, KEPT_CALLING, FINAL_TEXT]


def test_a_caller_that_needs_json_or_ignores_its_answers_gets_an_error(llm):
    class Orders(BaseModel):
        count: int

    loop = BareLoop(llm.url)
    assert asyncio.run(loop.run("loop task 1")) == KEPT_CALLING
    again = {"model": "m", "messages": loop.history[:-1]}
    with pytest.raises(RunStopped, match="kept calling"):
        loop.client.chat.completions.parse(**again, response_format=Orders)
    with pytest.raises(RunStopped):
        loop.client.chat.completions.create(**again, tool_choice="required")
    with pytest.raises(RunStopped):
        loop.client.chat.completions.create(**again)


def test_a_final_answer_has_as_many_choices_as_were_asked_for(llm):
    asyncio.run((loop := BareLoop(llm.url)).run("loop task 1"))
    reply = loop.client.chat.completions.create(model="m", messages=loop.history[:-1], n=3)
    assert [choice.message.content for choice in reply.choices] == [KEPT_CALLING] * 3


def test_a_raw_response_can_still_be_pickled(llm):
    messages = [{"role": "user", "content": "text task 1"}]
    raw = BareLoop(llm.url).client.chat.completions.with_raw_response.create(model="m", messages=messages)
    assert pickle.loads(pickle.dumps(raw.http_response)).json() == raw.http_response.json()


def test_the_guard_comes_back_after_an_instrumentor_restores_the_clients_method(llm, monkeypatch):
    monkeypatch.setattr(openai.OpenAI, "request", inspect.unwrap(openai.OpenAI.request), raising=False)
    assert run(llm, "loop task 1") == KEPT_CALLING


def test_tools_under_the_same_guard_are_skipped_and_count_once(llm):
    guard_clients(guard := Guard())
    executed = []

    @guard.tool
    def lookup_orders(customer, limit):
        return executed.append(customer) or "none"

    def as_a_framework(**given):
        try:
            return json.dumps(lookup_orders(**given))
        except RunStopped as reason:
            return f"Error: {reason}"

    for task in "loop task 1", "loop task 2":
        assert run(llm, task, tool=as_a_framework) == KEPT_CALLING
        assert (len(llm.requests[task]), llm.told(task)) == (4, [])
    assert len(executed) == 4


def test_a_tool_that_runs_in_another_task_than_its_model_call_counts_for_no_other_user(llm):
    guard_clients(guard := Guard())
    executed = []

    @guard.tool
    def send_receipt(customer, limit):
        executed.append(customer)
        return f"receipt {len(executed)}"

    async def serve(number):
        loop = BareLoop(llm.url, is_async=True)
        await asyncio.create_task(loop.run(f"loop task {number}", turns=1))
        return send_receipt(customer="ada", limit=3)

    assert [asyncio.run(serve(number)) for number in range(6)] == [f"receipt {number + 1}" for number in range(6)]


def test_a_large_result_is_judged_in_an_async_client(llm):
    rows = json.dumps([{"order": number, "state": "open"} for number in range(3000)])
    assert run(llm, "loop task 1", is_async=True, tool=lambda **_: rows) == KEPT_CALLING


def test_messages_in_an_iterator_reach_the_provider(llm):
    client = BareLoop(llm.url, "messages").client
    messages = iter([{"role": "user", "content": iter([{"type": "text", "text": "text task 1"}])}])
    assert client.messages.create(model="m", max_tokens=9, messages=messages).content[0].text == FINAL_TEXT


def test_a_request_goes_through_if_the_guard_has_a_bug(llm, monkeypatch, caplog):
    monkeypatch.setattr("loopwatch_collector.internal_errors.raise_errors", False)
    monkeypatch.setattr("loopwatch.guard.clients.run.ClientRun.catch_up", None)
    caplog.set_level(logging.DEBUG, "loopwatch")
    assert run(llm, "five task 1") == FINAL_TEXT and "could not read a request" in caplog.text


@pytest.mark.parametrize("framework", agents.FRAMEWORKS)
def test_a_framework_is_stopped_with_no_adapter_and_an_adapter_is_left_to_it(model, framework):
    def outcome(guard):
        shop, url = agents.Shop(), model.url("long_loop")
        return asyncio.run(getattr(agents, framework)(url, shop, guard)), len(shop.executed), model.calls_served(url)

    assert outcome(None) == (KEPT_CALLING, 4, 4)
    guard_clients(Guard(max_model_calls=1))
    with_both = outcome(Guard())
    guard_clients(False)
    assert with_both == outcome(Guard())
