"""Each cause at its threshold and just short of it, and the honest work that looks most like it."""

import json
import random
from itertools import pairwise

import pytest
from msgspec.structs import replace

from loopwatch.config.settings import Settings
from loopwatch_alerts.rules import agent_loop
from loopwatch_alerts.rules.rule import Context
from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.runs.assembly import gather, runs_of
from tests.support.story import NOON, SECOND, Story, fired, new_id, report

WORDS = [
    "claim",
    "rules",
    "terms",
    "policy",
    "guide",
    "process",
    "limits",
    "details",
    "steps",
    "help",
    "form",
    "time",
    "fees",
]
ANGLES = [f"{one} {other}" for one, other in pairwise(WORDS)]  # each keeps a word of the last
BLOCK_PAGE = {"status": "success", "output": "<h1>Access denied</h1>"}


def prose(seed, length=80):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices("abcdefghijklmnop", k=6)) for _ in range(length))


def story_of(times, step, **options):
    story = Story(**options)
    for n in range(times):
        step(story, n)
    return story.finish()


class Team:
    """Agents that share one history, each with a span of its own for every turn."""

    def __init__(self, **options):
        self.story = Story(**options)

    def turn(self, agent, act):
        story, outer = self.story, (self.story.root, self.story.began)
        story.root, story.began, story.agent = new_id(16), story.now, agent
        act(story).end()
        story.spans[-1] = replace(story.spans[-1], parent_id=outer[0])
        story.root, story.began = outer
        return self

    def say(self, agent, text):
        self.turn(agent, lambda story: story.answer(text)).story.prompt.pop()
        self.story.user(text, name=agent)
        return self

    def hand(self, agent, to, arguments=None):
        return self.turn(agent, lambda story: story.call(f"transfer_to_{to}", arguments or {}, "Transferred."))


def search(query, result):
    return lambda s, n: s.call(arguments={"query": query(n)}, result=result(n) if callable(result) else result)


def reworded(stem, endings, result):
    return search(lambda n: f"{stem}{endings.split()[n]} {endings.split()[n - 1]}", result)


def click(story, n, page="- button 'Pay' [ref=s{n}e2]"):
    story.call("click", {"ref": f"s{n}e2"}, "ok").user(page.format(n=n + 1))


REWORDINGS = {
    "nothing found": search(lambda n: f"damaged parcel refund {ANGLES[n]}", "No results."),
    "the result quotes the query": search(
        lambda n: f"damaged parcel refund {ANGLES[n]}", lambda n: f"Nothing for 'damaged parcel refund {ANGLES[n]}'"
    ),
    "the same documents with other scores": search(
        lambda n: f"damaged parcel refund {ANGLES[n]}",
        lambda n: [{"text": prose(doc), "score": 0.9 - n / 100 - doc / 7} for doc in range(3)],
    ),
    "Chinese": reworded("包裹损坏如何申请退款", "规则 条款 政策 指南 流程 期限", "没有找到结果。"),
    "Thai": reworded("วิธีขอคืนเงินพัสดุเสียหาย", "กฎ เงื่อนไข นโยบาย คู่มือ ขั้นตอน เวลา", "ไม่พบ"),
    "Hindi": reworded("टूटे पार्सल की धनवापसी ", "नियम शर्तें नीति मदद चरण समय", "कुछ नहीं मिला"),
    "German": reworded("Paket Schaden Erstattung ", "Regeln Frist Hilfe Ablauf Antrag Kosten", "Keine Treffer."),
    "scripts that meet one wall": lambda s, n: s.call(
        "python", {"code": f"print(get('https://shop.example/p', timeout={n + 1}).text)"}, BLOCK_PAGE
    ),
    "a fresh ref, with the page in the result": lambda s, n: s.call(
        "click", {"element": "Pay", "ref": f"e{n}"}, f"{prose(0)}\n- button 'Pay' [ref=e{n + 1}]"
    ),
    "a fresh ref, with the page in a user message": click,
    "a limit that grows, and a comment": lambda s, n: s.call(
        arguments={"query": "damaged parcel refund", "k": 5 + n, "explanation": prose(n, 9)}
    ),
    "a wall with a fresh id": lambda s, n: s.call(
        "bash", {"command": f"curl --retry {n} https://shop.example"}, f"Enable cookies to go on. Ray ID: {new_id(16)}"
    ),
    "a status line": lambda s, n: s.call("report", {"text": f"The work is all done {ANGLES[n]}"}, "Received."),
}


@pytest.mark.parametrize("kind", REWORDINGS)
def test_reworded_calls_fire_at_the_fifth_that_brings_nothing(kind):
    assert fired(story_of(5, REWORDINGS[kind])) == []
    assert fired(story_of(6, REWORDINGS[kind])) == [("agent_loop", "reworded_call", 6)]


def test_a_circle_says_what_went_round_and_wastes_all_but_its_first_call():
    [alert] = report(story_of(8, REWORDINGS["nothing found"])).alerts
    assert alert.summary == "search was called 8 times in other words, and brought nothing new."
    assert (alert.severity, alert.tool, alert.wasted_usd) == ("warning", "search", pytest.approx(7 * 0.00018))


def test_a_stray_new_result_hides_no_circle():
    step = search(lambda n: f"damaged parcel refund {ANGLES[n]}", lambda n: "No results." if n % 3 else prose(n))
    assert [cause for _, cause, _ in fired(story_of(12, step))] == ["reworded_call"]


INSTRUCTION = "Please open the station's page, and find the daily highs for the month that was asked about, {}."


def test_an_instruction_that_is_said_again_must_bring_more_than_half_new():
    def teammate(old_words):
        return lambda s, n: s.call(
            "ask_browser",
            {"instruction": INSTRUCTION.format(ANGLES[n])},
            f"{prose(f'old {n % 2}', old_words)} {prose(n, 200 - old_words)}",
        )

    assert [cause for _, cause, _ in fired(story_of(12, teammate(140)))] == ["reworded_call"]
    assert fired(story_of(12, teammate(20))) == []


def word(n):
    return prose(n, 1)


HONEST = {
    "searches that each bring something": search(lambda n: f"damaged parcel refund {word(n)}", prose),
    "results that overlap": search(
        lambda n: f"damaged parcel refund {word(n)}", lambda n: [prose(doc) for doc in range(2 * n, 2 * n + 4)]
    ),
    "other questions that find nothing": search(lambda n: prose(n, 4), "No results."),
    "one question about many companies": search(lambda n: f"open invoices of '{word(n).title()}'", "No results."),
    "one question about many topics": search(lambda n: f"open bugs about {word(n)}", "No results."),
    "one question about many Chinese companies": search(lambda n: f"{chr(0x534E + n)}科技有限公司", "未发现记录。"),
    "SQL over many columns": search(lambda n: f"SELECT * FROM orders WHERE {word(n)} < 0", "(0 rows)"),
    "commands with a footer": lambda s, n: s.call("bash", {"command": f"git branch -q {word(n)}"}, prose(0, 20)),
    "a rebase": lambda s, n: s.call(
        "bash", {"command": "git checkout --theirs lock"}, "Updated 1 path from index"
    ).call("bash", {"command": "git rebase --continue"}, f"Could not apply {word(n)}"),
    "moves in a game": lambda s, n: s.call("move", {"direction": "east"}, f"You are at {n}."),
    "one question about many days": search(lambda n: f"failed orders on day {n}", "No results."),
    "ids with one answer": lambda s, n: s.call("get_stock", {"sku": f"A{n}"}, f"Sold out. {prose(0)}"),
    "names with one answer": lambda s, n: s.call("get_user", {"name": f"John {word(n)}"}, "There is no such user."),
    "a teammate whose answers share their frame": lambda s, n: s.call(
        "ask_browser", {"instruction": INSTRUCTION.format(word(n))}, f"{prose('frame', 120)} {prose(n, 120)}"
    ),
    "writes with one long acknowledgement": lambda s, n: s.call(
        "update_todo", {"text": f"Do the next thing {word(n)}"}, prose(0)
    ),
    "notes": lambda s, n: s.call("note", {"text": prose(n, 8)}, "Noted."),
    "numbered progress": lambda s, n: s.call("report", {"text": f"Finished batch {n} of the import"}, "Received."),
    "quiet commands": lambda s, n: s.call("bash", {"command": f"sudo apt-get install -y {word(n)}"}, ""),
    "commands that say they worked": lambda s, n: s.call(
        "bash", {"command": f"make check shard {n}"}, "The command finished successfully with no output."
    ),
    "names that are unused": lambda s, n: s.call("bash", {"command": f"grep -rn {word(n)} src"}, "No matches found"),
    "one script over many files": lambda s, n: s.call(
        "bash", {"command": f"python check.py data/{word(n)}.csv"}, "Every row agrees with the schema"
    ),
    "one script over many pages": lambda s, n: s.call(
        "python", {"code": f"print(get('https://shop.example/p/{n}').text)"}, "<h1>Sold out for now</h1>"
    ),
    "buttons with one acknowledgement": lambda s, n: s.call("click", {"ref": f"e{n}"}, "The element was clicked."),
    "clicks that change the page": lambda s, n: click(s, n, "- heading 'Step {n}' [ref=s{n}e1]"),
    "three checks after each fix": lambda s, n: [
        s.call("shell", {"command": f"sed -i s/{word(n)}// api.py"}, ""),
        *(s.call("shell", {"command": f"make {check}"}, f"{check}: 1 problem") for check in ("test", "lint", "types")),
    ],
    "one label for many texts": lambda s, n: s.answer("positive").user(f"Classify this review: number {n}"),
    "a person who keeps saying thanks": lambda s, n: s.answer("You are welcome!").end().new_trace(4).user("Thanks"),
    "a program that says continue to a model that does": lambda s, n: s.answer(prose(n)).user("Continue."),
    "samples of one prompt": lambda s, n: s.answer("The answer is 42.").prompt.pop(),
    "code with repeated lines": lambda s, n: s.answer(
        json.dumps([{"id": row, "kind": "parcel", "state": "sent", "note": prose(n, 9)} for row in range(40)])
    ).user(f"More {n}"),
    "a grid of zeros": lambda s, n: s.answer("0, 0, 0, 0\n" * 200).user(f"Again {n}"),
    "a rate limit that passes": lambda s, n: [
        *(s.think(error="429 Too Many Requests") for _ in range(3)),
        s.call(arguments={"n": n}),
    ],
    "different requests that are refused": lambda s, n: [
        s.think(error="400 Bad Request").prompt.clear(),
        s.user(f"Try text {n}"),
    ],
    "an empty response now and then": lambda s, n: [s.think().prompt.pop(), s.call(arguments={"n": n})],
}


@pytest.mark.parametrize("work", HONEST)
def test_honest_work_is_silent(work):
    assert fired(story_of(20, HONEST[work], conversation="chat")) == []


def ping_pong(times, between=lambda team, n: None, arguments=lambda n: None):
    team = Team()
    for n in range(times):
        team.hand(*(("billing", "tech"), ("tech", "billing"))[n % 2], arguments(n))
        between(team, n)
    return team.story


@pytest.mark.parametrize("arguments", [lambda n: None, lambda n: {"reason": prose(n, 9)}])
def test_hand_offs_fire_in_the_third_round(arguments):
    assert fired(ping_pong(5, arguments=arguments)) == []
    [alert] = report(ping_pong(6, arguments=arguments)).alerts
    assert (alert.rule, alert.cause) == ("agent_loop", "handoff_cycle")
    assert alert.summary == "billing and tech handed the work on 6 times with nothing new done between."


@pytest.mark.parametrize(
    "between",
    [
        lambda team, n: n % 2 or team.turn("tech", lambda s: s.call(arguments={"n": n})),
        lambda team, n: n % 2 or team.say("tech", prose(n, 12)),
        lambda team, n: n % 2 and team.story.user(f"Another matter: {word(n)}"),
    ],
)
def test_hand_offs_with_work_between_are_silent(between):
    assert fired(ping_pong(20, between)) == []


def test_a_hand_off_that_has_no_effect_is_a_tool_loop():
    assert [rule for rule, _, _ in fired(Story().call("transfer_to_human", {}, "Done.", times=8))] == ["tool_loop"]


def talk(turns, line, agents=("writer", "critic")):
    team = Team()
    for n in range(turns):
        team.say(agents[n % len(agents)], line(n))
    return team.story


@pytest.mark.parametrize(
    "lines", [("It is done.", "Agreed, yes."), ("作業は完了しました。", "了解です。"), ("👍", "🙏")]
)
def test_a_chat_circle_fires_after_six_turns_that_say_nothing_new(lines):
    assert fired(talk(7, lambda n: lines[n % 2])) == []
    assert fired(talk(8, lambda n: lines[n % 2])) == [("agent_loop", "chat_circle", 6)]


@pytest.mark.parametrize(
    "line",
    [lambda n: f"Round {n}: I agree, and have nothing to add.", lambda n: f"Thank you, {prose(n, 2)}. Take care!"],
)
def test_a_counter_or_a_new_compliment_is_no_news(line):
    assert [cause for _, cause, _ in fired(talk(12, line))] == ["chat_circle"]


def test_an_agents_own_todo_list_hides_no_circle():
    def step(story, n):
        REWORDINGS["nothing found"](story, n).call("write_todos", {"todos": [f"Search, try {n}"]}, "Updated.")

    assert [cause for _, cause, _ in fired(story_of(8, step))] == ["reworded_call"]


def test_thanks_that_are_worded_anew_are_a_circle():
    chance = random.Random(3)
    parts = ("Thank you so much", "It was a pleasure", "You are very welcome", "Have a great day", "Take care", "Bye")
    story = talk(20, lambda n: "! ".join(chance.sample(parts, 3)))
    assert [cause for _, cause, _ in fired(story)] == ["chat_circle"]


@pytest.mark.parametrize(
    ("line", "agents"),
    [
        (lambda n: f"I can offer you {100 + n} dollars for it, and no more than that.", ("buyer", "seller")),
        (lambda n: "Looks good, go on." if n % 2 else prose(n), ("writer", "critic")),
        (lambda n: "No." if n % 2 else f"Here is my next question: is it a kind of {word(n)}?", ("guest", "host")),
        (lambda n: f"{prose(0, 400)} {word(n)}", ("coder", "reviewer")),
        (lambda n: f"Thanks. How about: {prose(n, 3)}", ("writer", "critic")),
        (lambda n: "I agree." if n % 8 else prose(n), tuple("abcdefgh")),
        (lambda n: f"{prose(0)} {word(n)}" if n % 2 else f"Now change {prose(n, 6)}", ("critic", "writer")),
    ],
)
def test_talk_that_moves_on_is_silent(line, agents):
    assert fired(talk(32, line, agents)) == []


def test_a_model_that_is_told_to_continue_and_says_the_same_is_a_circle():
    story = story_of(9, lambda s, n: s.answer("I have finished the task.").user("Continue."))
    assert [cause for _, cause, _ in fired(story)] == ["chat_circle"]


def delegation(depth, task):
    """As a server sees it while it goes on: no span above a model call has ended."""
    story = Story()
    for level in range(depth):
        story.ask("task", {"prompt": task(level)})
        story.prompt, story.root = [], new_id(16)
        story.user(task(level))
    return story


def test_recursion_fires_four_deep_while_it_goes_on():
    def task(level):
        return f"Find where invoices are rounded, and give the {ANGLES[level]}"

    assert fired(delegation(3, task)) == []
    assert fired(delegation(4, task)) == [("agent_loop", "recursion", 4)]


@pytest.mark.parametrize(
    "task",
    [
        lambda level: f"Add up the rows from 1 to {2 ** (10 - level)}",
        lambda level: f"Describe the folder {'/'.join(WORDS[: level + 2])}",
        lambda level: prose(level, 9),
    ],
)
def test_delegation_that_divides_the_work_is_silent(task):
    assert fired(delegation(8, task)) == []


def compacted(rounds, work=lambda story, n: None):
    story = Story()
    for n in range(rounds):
        for path in ("a.py", "b.py", "c.py"):
            story.call("read_file", {"path": path}, prose(path))
        work(story, n)
        story.user("Sum up.").answer(prose(n)).prompt.clear()
        story.user(prose(n))
    return story.call("read_file", {"path": "a.py"}, prose("a.py")).finish()


def test_reading_the_same_after_each_compaction():
    assert fired(compacted(2)) == []
    assert fired(compacted(3)) == [("agent_loop", "context_lost", 7)]
    assert fired(compacted(8, lambda story, n: story.call("edit_file", {"line": n}, "ok"))) == []


def test_rereading_in_a_shifting_order_after_each_summary():
    story, chance = Story(), random.Random(1)
    for n in range(4):
        for path in chance.sample("abcde", 5):
            story.call("read_file", {"path": f"{path}.py"}, prose(path))
        story.user("Sum up.").answer(prose(n)).prompt.clear()
        story.user(f"The work so far: {prose(n)}")
    assert [cause for _, cause, _ in fired(story.finish())] == ["context_lost"]


def test_three_speakers_need_no_more_turns_than_two():
    lines = "It is done.", "Agreed, all good.", "Yes, quite so."
    assert fired(talk(9, lambda n: lines[n % 3], "abc")) == [("agent_loop", "chat_circle", 6)]


def test_members_of_a_team_who_each_search_once_are_silent():
    team = Team()
    for n, agent in enumerate("abcdefgh"):
        team.turn(agent, lambda s, n=n: REWORDINGS["nothing found"](s, n)).hand(agent, "the_next")
    assert "reworded_call" not in [cause for _, cause, _ in fired(team.story)]


def test_jobs_that_each_read_the_same_files_lose_no_context():
    def job(story, n):
        story.call("read_file", {"path": "a"}, prose(1)).call("read_file", {"path": "b"}, prose(2)).answer(prose(n))
        story.prompt.clear()
        story.user(f"Job {n}")

    assert fired(story_of(10, job)) == []


@pytest.mark.parametrize(
    "text",
    [
        "Next I will update the notes. " * 100,
        prose(1, 300) + " 我需要再检查一次。" * 300 + "Done.",
        ("Wait, " + "x" * 60) * 400,
        "".join(f"{n}. Check the settings file.\n" for n in range(200)),
        (prose(2, 60) + "\n") * 12,
        "| a |" + " " * 9000 + "|",
    ],
)
def test_a_response_that_repeats_itself(text):
    assert fired(Story().answer(text).end()) == [("agent_loop", "repeated_text", 1)]


@pytest.mark.parametrize(
    ("cause", "threshold", "step"),
    [
        ("empty_response", 4, lambda s, n: s.think().prompt.pop()),
        ("empty_response", 4, lambda s, n: s.user("Continue.").answer(" \n")),
        ("model_error", 4, lambda s, n: s.think(error="Error code: 400 - context_length_exceeded")),
        ("model_error", 4, lambda s, n: s.user(f"Step {n}. The last call failed.").think(error="400 Bad Request")),
        ("model_error", 10, lambda s, n: s.think(error="429 Too Many Requests")),
    ],
)
def test_one_request_that_keeps_coming_to_nothing(cause, threshold, step):
    assert fired(story_of(threshold - 1, step)) == []
    assert fired(story_of(threshold, step)) == [("agent_loop", cause, threshold)]


@pytest.mark.parametrize(
    ("part", "alerts"),
    [
        ({"type": "reasoning", "content": "Wait, let me check. " * 200}, 1),
        ({"type": "tool_call", "name": "note", "arguments": '{"text": "' + "I will do it now. " * 200}, 1),
        ({"type": "tool_call", "name": "note", "arguments": json.dumps({"text": "Filler text. " * 200})}, 0),
        ({"type": "tool_call", "name": "write", "arguments": json.dumps({"text": "- It stays as it is.\n" * 300})}, 1),
        (
            {
                "type": "tool_call",
                "name": "edit",
                "arguments": {"edits": [{"new": "それから設定を確認します。" * 400}]},
            },
            1,
        ),
        ({"type": "tool_call", "name": "write", "arguments": {"text": "0,0,0,none,0.0,ok,n/a\n" * 900}}, 0),
        ({"type": "tool_call", "name": "write", "arguments": {"text": "#..........#\n" * 900}}, 0),
    ],
)
def test_repetition_beside_the_text(part, alerts):
    assert fired(Story().think(part).end()) == [("agent_loop", "repeated_text", 1)] * alerts


def test_requests_that_fail_side_by_side_were_not_retried():
    [span] = Story().think(error="400 Bad Request").spans
    assert fired([replace(span, span_id=new_id(16), start=NOON * SECOND + n) for n in range(12)]) == []


def test_where_a_tool_loop_explains_the_calls_only_it_fires():
    story = story_of(12, search(lambda n: f"damaged parcel refund {ANGLES[min(n, 8)]}", "No results."))
    assert [rule for rule, _, _ in fired(story)] == ["tool_loop"]
    assert [rule for rule, _, _ in fired(story, rules={"tool_loop": False})] == ["agent_loop"]


@pytest.mark.parametrize(
    "settings",
    [
        {"rules": {"agent_loop": False}},
        {"rules": {"agent_loop": {"reworded": 8}}},
        {"tools": {"search": {"rules": {"agent_loop": False}}}},
        {"tools": {"search": {"polls": True}}},
        {"services": {"shop": {"ignore": True}}},
    ],
)
def test_settings_that_keep_it_quiet(settings):
    assert fired(story_of(8, REWORDINGS["nothing found"]), **settings) == []


def test_the_shortcut_past_short_runs_changes_no_finding():
    chance, skipped, circling = random.Random(14), 0, 0
    kinds = [
        lambda size: story_of(size, chance.choice(list(REWORDINGS.values()))),
        lambda size: talk(size + 1, lambda n: "Thank you!"),
        lambda size: delegation(size, lambda level: f"Find where invoices are rounded, {ANGLES[level]}"),
        lambda size: compacted(size // 2),
        ping_pong,
    ]
    names = "reworded", "handoffs", "depth", "chat", "compactions", "fruitless"
    for _ in range(200):
        limits = {name: chance.randint(2, 6) for name in names}
        settings = Settings.model_validate({"rules": {"agent_loop": limits}})
        own, context = agent_loop.AgentLoopSettings(**limits), Context(settings.policy())
        facts = read_facts(Hasher(), chance.choice(kinds)(chance.randint(1, 6)).spans)
        for run in runs_of(gather(facts), settings.price_list()):
            found = list(agent_loop.circle_findings(run, own, context))
            assert agent_loop.may_hold_a_circle(run, own) or not found
            skipped += not agent_loop.may_hold_a_circle(run, own)
            circling += bool(found)
    assert skipped > 20 and circling > 20
