import random
from dataclasses import dataclass

from loopwatch_collector.identity.hashing import differ
from loopwatch_collector.identity.linking import Linker

RANDOM_ID = "call_Jq3fX9aK2mB7cD4eF6gH8iLn"


@dataclass(eq=False)
class Request:
    name: str
    call_id: str = ""
    args_hash: str | None = None


def offered(*requests):
    linker = Linker()
    linker.offer("trace", "agent", 0, 1, requests)
    return linker


def test_arguments_choose_a_request_then_order_does_and_then_none_is_certain():
    one, two = Request("search", "", "v1:1"), Request("search", "", "v1:2")
    linker = offered(one, two)
    claims = [linker.claim("trace", "agent", "search", "", own) for own in ("v1:2", None, None, "v1:1")]
    assert claims == [two, one, None, one]


def test_only_a_random_id_finds_its_request_from_another_scope():
    drawn, counted = Request("search", RANDOM_ID), Request("search", "call_0")
    linker = offered(drawn, counted)
    assert linker.claim("other", "", "search", RANDOM_ID, None) is drawn
    assert linker.claim("other", "", "search", "call_0", None) is None


def test_agents_side_by_side_each_claim_their_own_request():
    mine, theirs = Request("search", "call_0", "v1:1"), Request("search", "call_0", "v1:2")
    linker = offered(mine)
    linker.offer("trace", "other agent", 0, 2, [theirs])
    assert linker.claim("trace", "agent", "search", "call_0", None) is mine
    assert linker.claim("trace", "other agent", "search", "call_0", None) is theirs


def test_an_earlier_request_does_not_stand_in_for_an_output_that_cannot_be_seen():
    linker = offered(Request("search", "call_0", "v1:1"))
    linker.offer("trace", "agent", 2, 3, None)
    assert linker.claim("trace", "agent", "search", "call_0", None) is None


def test_the_oldest_requests_are_forgotten_past_the_capacity():
    linker, requests = Linker(2), [Request("search", f"{RANDOM_ID}{number}") for number in range(3)]
    for scope, request in enumerate(requests):
        linker.offer(scope, "", 0, 1, [request])
    claims = [linker.claim(scope, "", "search", each.call_id, None) for scope, each in enumerate(requests)]
    assert claims == [None, *requests[1:]]


def search_one_by_one(requests, claimed, wanted):
    ids_match = [each for each in requests if not wanted.call_id or each.call_id in ("", wanted.call_id)]
    matching = [each for each in ids_match if each.name == wanted.name]
    if waiting := [each for each in matching if each not in claimed]:
        return next((each for each in waiting if wanted.args_hash and each.args_hash == wanted.args_hash), waiting[0])
    again = [each for each in matching if not differ(each.args_hash, wanted.args_hash)]
    return again[-1] if len({each.args_hash for each in again}) == 1 else None


def test_the_index_finds_what_a_plain_search_finds():
    chance = random.Random(1)

    def draw():
        return Request(*map(chance.choice, ("ab", ["", "0", "1"], [None, "v1:1", "v1:2", "v1-key:1"])))

    for _ in range(500):
        requests, claimed = [draw() for _ in range(chance.randint(1, 6))], []
        linker = offered(*requests)
        for wanted in (draw() for _ in range(12)):
            claimed.append(search_one_by_one(requests, claimed, wanted))
            assert linker.claim("trace", "agent", wanted.name, wanted.call_id, wanted.args_hash) is claimed[-1]
            if claimed[-1] and wanted.args_hash:  # as when a framework fills in defaults
                claimed[-1].args_hash = wanted.args_hash
