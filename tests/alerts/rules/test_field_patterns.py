"""Situations from public bug reports. Their answers are model-labelled."""

import json
from itertools import pairwise

import pytest

from loopwatch_collector.extract.no_content import without_content
from loopwatch_collector.extract.span_facts import read_content_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.identity.sealing import Seal
from tests.support.recordings import DATA, load
from tests.support.story import fired, report

CASES = {case["service"]: case for case in json.loads((DATA / "field/patterns.expected.json").read_text())}


@pytest.mark.parametrize("name", CASES)
def test_the_known_answer(name):
    """`a|b` asks for one alert of either rule."""
    wanted = {rule: (either, cause) for either, cause in CASES[name]["alerts"].items() for rule in either.split("|")}
    found = [each for each in fired(load(f"field/{name}")) if each[0] not in CASES[name].get("allowed", ())]
    told = [
        (wanted[rule][0], wanted[rule][1] and cause) if rule in wanted else (rule, cause) for rule, cause, _ in found
    ]
    assert sorted(told) == sorted(CASES[name]["alerts"].items())


@pytest.mark.parametrize(("hasher", "seal"), [(Hasher(), Seal("token")), (Hasher("key"), Seal("token"))])
def test_the_alerts_are_the_same_without_content(hasher, seal):
    spans = [span for name in CASES for span in load(f"field/{name}")]
    bare = list(map(without_content, spans, map(seal.facts, read_content_facts(hasher, spans))))
    assert report(bare).alerts == report(spans).alerts


@pytest.mark.slow
def test_on_a_server_each_case_is_told_once_and_never_taken_back(start):
    server = start(slack_webhook_url=None, webhook_url=None)
    cases = [sorted(load(f"field/{name}"), key=lambda span: span.end) for name in CASES]
    for begin, end in pairwise([0, 5, 8, 11, 14, 19, 26, None]):
        server.post([span for spans in cases for span in spans[begin:end]])
        server.judge(0.5)
    server.wait(24, every=12)
    told = [(a["service"], a["rule"], a["cause"], a["count"]) for a in server.alerts if not a["merged"]]
    checked = report([span for spans in cases for span in spans]).alerts
    assert sorted(told, key=str) == sorted(((a.service, a.rule, a.cause, a.count) for a in checked), key=str)
