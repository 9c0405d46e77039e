"""Runs that stop learning, in shapes that no narrower pattern names, and long work that only looks like them."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from loopwatch_collector.extract.no_content import without_content
from loopwatch_collector.extract.span_facts import read_content_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.identity.numbering import without_numbering
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.identity.shell import only_inspects
from tests.alerts.rules.test_agent_loop import prose, story_of, word
from tests.support import circling
from tests.support.story import NOON, Story, fired, new_id, report

LABELS = prose("labels", 40).split()
CHINESE = "".join(chr(0x4E00 + 7 * n) for n in range(120))


def page(first, form="[{ref}]<button>{label}</button>"):
    return "\n".join(form.format(ref=first + 3 * n, label=label) for n, label in enumerate(LABELS))


def shell(story, command, output):
    return story.call("bash", {"command": command}, output)


def snapshot_and_click(form):
    return lambda s, n: s.call("snapshot", {}, page(95 + 200 * n, form)).call("click", {"ref": 98 + 200 * n}, "ok")


def guess(tool, refusal):
    return lambda s, n: s.call(tool, {"answer": word(n)}, refusal.format(word(n)))


def fruitless_grep(story, n):
    flags, place = ("-rn", "-ri", "-rl")[n % 3], ("src", ".", "lib/", "--include=*.py .")[n % 4]
    shell(story, f"grep {flags} '{word(n)}' {place}", "No matches found")


def lines(file, first=0, count=200):
    return "\n".join(prose(f"{file} {line}", 2 + line % 9) for line in range(first, first + count))


STUCK = {
    "parts of a file that was read whole": lambda s, n: shell(
        s, f"sed -n '{7 * n},+40p' a.py" if n else "cat a.py", lines("a", 7 * n, 40) if n else lines("a")
    ),
    "the same with a tool": lambda s, n: s.call(
        "read_file", {"path": "a.py", "start": 7 * n}, lines("a", 7 * n, 40) if n else lines("a")
    ),
    "an edit that never matches": lambda s, n: s.call("view", {"file": "a.py"}, prose(0)).call(
        "replace_text", {"file": "a.py", "old": " " * n}, "No occurrences were found, and the file is as it was."
    ),
    "a failing command between echoes": lambda s, n: (
        s.call("bash", {"command": "make"}, error="Exit code 2: no rule")
        and shell(s, f"echo checking step {n}", f"checking step {n}")
    ),
    "a long cycle": lambda s, n: s.call("read_file", {"path": f"{n % 8}.py"}, prose(n % 8)),
    "reading again through a shell": lambda s, n: shell(
        s, f"{('cat', 'head -n 90', 'tail -n 99')[n % 3]} {n % 7}.py", prose(n % 7)
    ),
    "guesses that are submitted": guess("submit", "Wrong flag!"),
    "guesses that are quoted back": guess("check_answer", "Incorrect: {} is not it."),
    "guesses with a verdict in JSON": guess("send_solution", '{{"correct": false}}'),
    "guesses in Spanish": guess("probar", "Clave incorrecta"),
    "guesses in Chinese": guess("tijiao", "答案错误"),
    "guesses through a shell": lambda s, n: shell(s, f"./vault --key k{n}", "Access denied"),
    "ids that are made up": lambda s, n: s.call("get_plan", {"id": f"P{n}"}, error=f"Plan P{n} not found"),
    "a fruitless search of files": fruitless_grep,
    "one control under a new index": lambda s, n: s.call("click", {"index": 200 * n}, page(95 + 200 * n)),
    "one control at a new position": lambda s, n: s.call("tap", {"x": 10 + n, "y": 40}, CHINESE),
    "one command between idle ones": lambda s, n: shell(s, "make all", prose(0)) and shell(s, f"echo {n}", ""),
    "output that differs and tells nothing": lambda s, n: shell(s, "make all", f"{prose(0, 300)} job {new_id()}"),
    "snapshots with indexes": snapshot_and_click("[{ref}]<button>{label}</button>"),
    "snapshots with refs at the end": snapshot_and_click("- link {label} @e{ref}"),
    "snapshots with refs in JSON": snapshot_and_click('{{"role": "link", "name": "{label}", "id": "n{ref}"}},'),
    "a page in a user message": lambda s, n: s.call("click", {"index": n}, "ok").user(page(95 + 200 * n)),
    "a dummy parameter": lambda s, n: s.call("fetch", {"url": f"https://a.example/p?_={n}"}, prose(0)),
    "a block page with a new id": lambda s, n: s.call(
        "get", {"url": f"http://a.example?{n}"}, f"{prose(0)} {new_id()}"
    ),
    "a dummy parameter through a shell": lambda s, n: shell(s, f"curl -s https://a.example/p?r={n}", prose(0)),
}


@pytest.mark.parametrize("shape", STUCK)
def test_a_stuck_run_is_one_alert_with_or_without_content(shape):
    story = story_of(20, STUCK[shape])
    [alert] = report(story).alerts
    assert alert.rule in ("agent_loop", "tool_loop") and alert.since_turn <= 9
    facts = map(Seal("token").facts, read_content_facts(Hasher("key"), story.spans))
    assert report(list(map(without_content, story.spans, facts))).alerts == [alert]


@pytest.mark.parametrize("shape", [shape for shape in STUCK if shape.startswith(("snapshots", "a dummy"))])
def test_the_plainest_shapes_take_only_a_few_rounds(shape):
    assert len(fired(story_of(6, STUCK[shape]))) == 1


def record(n):
    return {"id": 1000 + n, "cents": 977 * n, "status": "paid", "terms": prose("terms", 200)}


def figures(n):
    chance = random.Random(n)
    return "\n".join(f"epoch {epoch} loss {chance.random():.4f} accuracy {chance.random():.3f}" for epoch in range(12))


def grid(n):
    chance = random.Random(n)
    return "\n".join(" ".join(str(chance.randrange(10)) for _ in range(9)) for _ in range(9))


WORK = {
    "a long file, part by part": lambda s, n: s.call(
        "read_file", {"path": "a.py", "start": 30 * n}, lines("a", 30 * n, 40)
    ),
    "records that differ in a few figures": lambda s, n: s.call("get_invoice", {"id": n}, record(n)),
    "writes with one long answer": lambda s, n: s.call("create_ticket", {"order": n}, record(0)),
    "writes of an unknown tool": lambda s, n: s.call("actualizar", {"id": n}, "El registro se ha guardado bien"),
    "applications that are rejected": lambda s, n: s.call("reject_application", {"id": n}, "Application rejected"),
    "records that are set to rejected": lambda s, n: s.call("update_application", {"id": n}, {"status": "rejected"}),
    "addresses that are not valid": lambda s, n: s.call("validate_email", {"to": f"{n}@example"}, {"valid": False}),
    "mails about a wrong address": lambda s, n: s.call("send_email", {"to": n}, "Sent: Wrong address, Maria Ferrado"),
    "imports with no failure": lambda s, n: s.call("upload", {"file": n}, {"failed": 0, "invalid": [], "rows": 9}),
    "a sweep of parameters": lambda s, n: shell(s, f"python train.py --seed {n}", figures(n)),
    "moves on a large board": lambda s, n: s.call("play", {"move": "left"}, f"{lines('board')}\nYou are at {word(n)}"),
    "a grid that changes": lambda s, n: s.call("play", {"move": "left"}, grid(n)),
    "edits, each with the same checks": lambda s, n: [
        s.call("edit_file", {"line": n}, "ok"),
        *(shell(s, f"make {check}", prose(check)) for check in ("test", "lint", "types")),
    ],
    "edits through a shell, each with a look": lambda s, n: [
        shell(s, f"sed -i '{n}d' api.py", ""),
        shell(s, "cat api.py", f"{prose(0, 400)} {word(n)}"),
    ],
    "two new results in five": lambda s, n: s.call("open", {"index": n}, prose(n if n % 5 < 2 else 0)),
    "a question after each few looks": lambda s, n: [
        *(s.call("click", {"index": 9 * n + look}, prose(0)) for look in range(4)),
        s.answer(prose(n)).user(f"And {word(n)}?"),
    ],
    "results that can't be seen": lambda s, n: s.call("click", {"index": n}, "[REDACTED]"),
}


@pytest.mark.parametrize("work", WORK)
def test_long_work_is_silent(work):
    assert fired(story_of(40, WORK[work]), rules={"llm_calls_per_trace": False}) == []


@pytest.mark.parametrize(
    "step",
    [
        lambda s, n: s.call("get_order", {"id": n}, error="API key not found"),
        lambda s, n: s.call("get_order", {"id": n}, error="404 Not Found"),
        lambda s, n: s.call("bash", {"command": f"cat {n}.py"}, error="The sandbox is not running"),
    ],
)
def test_a_tool_that_fails_on_everything_is_reported(step):
    assert len(fired(story_of(25, step))) == 1


def test_ids_that_the_user_gave_may_all_be_missing():
    story = Story().user(f"Check {' '.join(f'P{n}' for n in range(20))}")
    for n in range(20):
        STUCK["ids that are made up"](story, n)
    assert fired(story.finish()) == []


def test_workers_of_one_name_each_learn_for_themselves():
    workers = [Story(at=NOON + n / 100).call("open", {"page": "guide"}, prose(0)).finish() for n in range(15)]
    assert fired([replace(span, trace_id=workers[0].trace_id) for worker in workers for span in worker.spans]) == []


def test_the_alert_says_what_the_agent_kept_doing_since_when_and_at_what_cost():
    [alert] = report(circling.no_new_information(Story())).alerts
    assert alert.summary == (
        "For 12 turns the agent learned almost nothing. It kept calling click (8 times) and scroll (4 times)."
    )
    assert (alert.severity, alert.tool, alert.since_turn) == ("warning", "click", 4)
    assert alert.wasted_usd == pytest.approx(12 * 0.00018)


@pytest.mark.parametrize(("limit", "turns"), [(10, 10), (15, 15)])
def test_it_fires_at_its_limit_and_not_before(limit, turns):
    step, rules = STUCK["one control under a new index"], {"agent_loop": {"fruitless": limit}}
    assert fired(story_of(turns, step), rules=rules) == []  # the first page is new
    assert fired(story_of(turns + 1, step), rules=rules) == [("agent_loop", "no_new_information", turns)]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 30), st.integers(0, 30), st.sets(st.integers(3, 8), max_size=1))
def test_work_around_a_stall_and_a_stray_find_in_it_move_neither_end(before, after, strays):
    pages = [*range(before), *(-n if n in strays else 0 for n in range(20)), *range(100, 100 + after)]
    story = story_of(len(pages), lambda s, n: s.call("click", {"index": n}, prose(f"page {pages[n]}")), history=2)
    [alert] = report(story).alerts
    assert (alert.since_turn, alert.count) == (before + 1, 20)


@pytest.mark.parametrize(
    "text",
    [
        " and ".join(str(n / 7) for n in range(1, 40)),
        grid(1),
        json.dumps([{"cents": n**5, "items": 2} for n in range(5, 30)]),
        "Step 5 of 9",
    ],
    ids=["decimals", "a grid", "amounts", "a few numbers"],
)
def test_figures_are_not_taken_for_numbering(text):
    assert without_numbering(text.encode()) == text.encode()


@pytest.mark.parametrize(
    ("command", "inspects"),
    [
        ("cd src && grep -rn 'a > b' . 2>/dev/null | head", True),
        ("git status --short", True),
        ("sed -n '1,9p' a.py", True),
        ("sed -i '1d' a.py", False),
        ("cat <<EOF > a.py", False),
        ("find . -name '*.pyc' -delete", False),
        ("ls && make", False),
        ("lsof -i", False),
    ],
)
def test_a_command_that_only_reads(command, inspects):
    assert only_inspects(command) == inspects
