"""What a problem's runs have in common, and healthy ones don't."""

import random

import pytest

from loopwatch_alerts.model.traits import Contrast, Trait, telling_traits
from tests.dashboards.test_mcp import call, text_of
from tests.support.instructed import Instructed

VALUES = {"version": 3, "model": 2, "system_prompt": 4, "tool_error": 6, "customer": 60}
PLANTED = Trait("version", "new")


def simulated(chance, runs, planted_share=0.0):
    """Each kind's values are as uneven as real customers are."""
    drawn = [
        chance.choices([Trait(kind, str(n)) for n in range(count)], [1 / (n + 1) for n in range(count)], k=runs)
        for kind, count in VALUES.items()
    ]
    return [{*run, PLANTED} if chance.random() < planted_share else set(run) for run in zip(*drawn, strict=True)]


def named(chance, runs, healthy, shares=(0, 0)):
    found = telling_traits(simulated(chance, runs, shares[0]), simulated(chance, healthy, shares[1]))
    return [contrast.trait for contrast in found]


def test_unrelated_traits_are_almost_never_named():
    chance = random.Random(1)
    sizes = [(3, 100), (5, 20), (10, 100), (30, 30), (60, 200)] * 200
    assert sum(bool(named(chance, *size)) for size in sizes) <= 5


@pytest.mark.parametrize(("runs", "shares"), [(5, (1, 0.05)), (20, (0.9, 0.2)), (80, (0.6, 0.1)), (40, (1, 0.5))])
def test_a_planted_trait_is_named_alone(runs, shares):
    chance = random.Random(2)
    assert sum(named(chance, runs, 200, shares) == [PLANTED] for _ in range(100)) >= 95


def test_a_small_difference_is_not_named_however_certain():
    assert Contrast(PLANTED, 90, 300, 60, 600).chance < 1e-12
    assert not telling_traits([{PLANTED}] * 90 + [set()] * 210, [{PLANTED}] * 60 + [set()] * 540)


def test_the_chance_is_that_of_fisher_s_tea_tasting():
    assert Contrast(PLANTED, 3, 4, 1, 4).chance == pytest.approx(17 / 70)


def test_runs_whose_prompt_is_unseen_are_no_evidence_against_it():
    prompt = {Trait("system_prompt", "ab12")}
    assert not telling_traits([prompt] * 20, [prompt] * 20 + [set()] * 200)


def run(times=1, login_error=None, tool="search", **options):
    story = Instructed(**{"service_version": "1.0", "user": "ada"} | options)
    return story.call("login", result="Welcome", error=login_error).call(tool, times=times).finish()


def problem_of(server):
    [problem] = [each for each in server.get("/api/problems")["problems"] if each["rule"] == "tool_loop"]
    return problem["id"], server.get(f"/api/problems/{problem['id']}")["in_common"]


def test_each_kind_is_named_with_both_shares(start):
    odd = {
        "service_version": "<b>2",
        "model": "gpt-4o",
        "system": "<i>Go.",
        "user": "bo",
        "login_error": "HTTP 500",
    }
    troubled, healthy = [run(3, **odd) for _ in range(6)], [run() for _ in range(19)]
    # None of these is a healthy run of the same service and time that called the tool.
    others = [run(tool="browse", **odd), run(service="bank", **odd), run(deployment_environment="test", **odd)]
    server = start().send(run(**odd)).wait(7200).send(*troubled, *healthy, run(**odd), *others)
    problem_id, found = problem_of(server)
    traits = {each["kind"]: each for each in found["traits"]}
    assert len(traits["system_prompt"]["value"]) == 4 and len(found["traits"]) == 5
    kinds = "version", "model", "customer", "tool_error"
    assert [traits[kind]["value"] for kind in kinds] == ["<b>2", "gpt-4o", "bo", "login"]
    for each in found["traits"]:
        assert [each[key] for key in ("runs", "of_runs", "healthy_runs", "of_healthy_runs")] == [6, 6, 1, 20]
        assert each["trace_id"] in {story.trace_id for story in troubled}
        assert each["healthy_trace_id"] in {story.trace_id for story in healthy}
    page = server.page(f"/problems/{problem_id}")
    assert "Version <code>&lt;b&gt;2</code>" in page and "100%" in page and "1 of 20" in page
    assert traits["system_prompt"]["change"] == "- Help with orders.\n+ <i>Go." and not traits["model"]["change"]
    assert "+ &lt;i&gt;Go." in page
    told = call(server, "compare_runs", problem_id=problem_id)["traits"]
    assert [text_of(each["change"])[:6] for each in told if each.get("change")] == ["- Help"]
    assert [(each["kind"], text_of(each["value"]), each["healthy_share"]) for each in told] == [
        (each["kind"], each["value"], 0.05) for each in found["traits"]
    ]


def test_it_says_why_nothing_is_named(start):
    server = start().send(run(3), run(3))
    assert "too few runs to tell" in problem_of(server)[1]["note"]
    # A loop meets more stray errors only because it is longer.
    server.send(*(Instructed().call(times=4).call(error="HTTP 500").finish() for _ in range(8)))
    assert "too few healthy runs" in problem_of(server)[1]["note"]
    problem_id, found = problem_of(server.send(*(run() for _ in range(20))))
    assert not found["traits"] and found["note"].startswith("No version")
    assert found["note"] in server.page(f"/problems/{problem_id}")


def test_a_budget_s_subject_is_a_customer(start):
    server = start(custom_rules=[{"name": "tenants", "spend_by": "tenant", "above": 100, "window": "day"}])
    server.send(*(run(3, tenant="acme") for _ in range(5)), *(run(tenant="zenith") for _ in range(12)))
    assert [each["value"] for each in problem_of(server)[1]["traits"]] == ["tenant = acme"]
