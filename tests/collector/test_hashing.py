import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopwatch_collector.extract.outcomes import read_outcome
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.identity.hashing import Hasher, differ

texts = st.text(st.characters(exclude_characters="[<*"), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


def hashed(given, whole=True, key=None):
    found = Hasher(key).arguments(given, whole=whole)
    return found and found.hash


def test_the_hash_of_a_value_never_changes():
    assert hashed({"customer": "ada@example.com", "limit": 3}) == "v1:ecb5c039b53094412baebe8052cba73e"


@pytest.mark.parametrize(
    "spellings",
    [
        ['{"a":1,"b":2}', ' {\r\n "b" : 2.0, "a": 1e0 } ', {"b": 2.0, "a": 1}],
        ['{"n":"\\u00e9\\/"}', '{"n":"é/"}', {"n": "é/"}],
        ['{"n":0.10}', '{"n":1e-1}', {"n": 0.1}],
        ['{"n":-0.0}', '{"n":0}'],
        ['{"n":1e30}', '{"n":1' + "0" * 30 + "}"],
        ['{"n":"\\ud83d"}', {"n": "\ud83d"}],
        ["", "{}", {}],
    ],
)
def test_spellings_of_one_value_have_one_hash(spellings):
    assert len({hashed(each) for each in spellings} - {None}) == 1
    assert hashed(spellings[0]) == hashed(spellings[-1]) is not None


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ('{"n":123456789012345678901234}', '{"n":123456789012345678901235}'),
        ('{"n":0.1000000000000000000000000000001}', '{"n":0.1000000000000000000000000000002}'),
        ('{"n":1e999999}', '{"n":2e999999}'),
        ('{"n":1}', '{"n":true}'),
        ('{"n":1}', '{"n":"1"}'),
        ('{"n":1.5}', '{"n":"1.5"}'),
        ("[1,2]", "[2,1]"),
        ('{"n":null}', "{}"),
        ("abc", '"abc"'),
    ],
)
def test_unequal_values_differ(one, other):
    assert differ(hashed(one), hashed(other))


@pytest.mark.parametrize(
    "given", [None, '{"command": "cd /sr', "", "__REDACTED__", '{"to": "[REDACTED]"}', '{"p": "***"}', "12"]
)
def test_cut_redacted_and_absent_arguments_are_unknown(given):
    assert hashed(given, whole=False) is None


def test_broken_json_that_is_known_to_be_whole_is_hashed():
    assert Hasher().arguments('{"limit":', whole=True).broken


def test_hashes_under_different_keys_are_never_compared():
    plain, one, other = (hashed({"a": 1}, key=key) for key in (None, "one", "other"))
    assert len({each.partition(":")[2] for each in (plain, one, other)}) == 3
    assert not differ(plain, one) and not differ(one, other)


@given(values)
def test_a_value_hashes_alike_as_text_and_as_a_structure(value):
    assert hashed([value]) == hashed(json.dumps([value], indent=2, sort_keys=True)) is not None


@given(values, values)
def test_only_equal_values_share_a_hash(one, other):
    if hashed([one]) == hashed([other]):
        assert json.loads(json.dumps(one), parse_int=float) == json.loads(json.dumps(other), parse_int=float)


@given(st.text(st.characters()) | st.text('{}[]":,\\ud801e-.9N\ud800\0', max_size=30))
def test_any_text_hashes_the_same_twice(text):
    assert hashed(text) == hashed(text)
    assert read_outcome(Hasher(), text, failed=True).failed


def test_very_deep_text_is_no_crash():
    assert hashed("[" * 100_000 + "]" * 100_000, whole=False) is None


def outcome(result, **options):
    return read_outcome(Hasher(), result, **options)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (
            '{"items": [1], "at": "2026-12-01T10:00:00Z", "took_ms": 31}',
            '{"items": [1], "at": "2026-12-01T10:00:09Z", "took_ms": 4}',
        ),
        ('{"items": [1, 2], "requestId": "a"}', '{"items": [2, 1], "requestId": "b"}'),
        ("{'items': [1, 2], 'timestamp': 1796126400}", "{'items': [2, 1], 'timestamp': 1796126401}"),
        ("3 failed in 1.52s", "3 failed in 1.61s"),
        ("Error: no connection (attempt 2 of 9)", "Error: no connection (attempt 3 of 9)"),
        ("No match. request_id=abcdef", "No match. request_id=fedcba"),
        ('{"hits": [], "time": 1796126400, "searchTime": 3}', '{"hits": [], "time": 1796126409, "searchTime": 5}'),
        (
            {"body": '{"items": [1, 2]}', "x-amzn-requestid": "a"},
            {"body": '{"items": [2, 1]}', "x-amzn-requestid": "b"},
        ),
        ("a.txt\nb.txt", "b.txt\na.txt"),
    ],
)
def test_results_that_differ_only_in_volatile_parts_are_the_same(one, other):
    assert outcome(one).hash != outcome(other).hash
    assert outcome(one).stable_hash == outcome(other).stable_hash


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ('{"rows_done": 10}', '{"rows_done": 35}'),
        ("page 1", "page 2"),
        ('{"id": "a1"}', '{"id": "a2"}'),
        ("3 failed", "2 failed"),
    ],
)
def test_results_that_really_change_differ(one, other):
    assert outcome(one).stable_hash != outcome(other).stable_hash


@pytest.mark.parametrize(
    ("result", "waiting"),
    [
        ('{"status": "IN_PROGRESS"}', True),
        ('{"job": {"state": "queued"}}', True),
        ('{"done": false}', True),
        ("The export is still running.", True),
        ("pending", True),
        ('{"JobStatus": "IN_PROGRESS"}', True),
        ('{"deployment": {"readyState": "BUILDING"}}', True),
        ('{"success": false, "status": "pending"}', True),
        ({"content": [{"type": "text", "text": '{"isCompleted": false}'}], "isError": False}, True),
        ('{"error": "Try again later", "message": "Please wait"}', False),
        ("No pending orders.", False),
        ('[{"order": 1, "status": "pending"}]', False),
        ("Error: try again later", False),
    ],
)
def test_results_that_say_to_wait(result, waiting):
    assert outcome(result).waiting == waiting


@pytest.mark.parametrize(
    ("error", "permanent"),
    [
        ("404 Not Found", True),
        ("HTTP 422", True),
        ("400 Bad Request: timeout must be positive", True),
        ("404 Client Error for /orders/503", True),
        ("1 validation error for Order", True),
        ("429 Too Many Requests", False),
        ("status 408", False),
        ("503 Service Unavailable", False),
        ("connection to db:443 was reset after 450 ms", False),
    ],
)
def test_errors_that_cannot_pass(error, permanent):
    assert outcome(error, failed=True).permanent == permanent


@pytest.mark.parametrize(
    "call_id",
    [
        "call_Jq3fA81xZk0pLm2n",
        "toolu_01A09q90qw90lq917835lq9",
        "D681PevKs",
        "call_x8k2m9qa",
        "call_48213957",
        "call_kqzjwhxp",
        "123e4567-e89b-12d3-a456-426614174000",
    ],
)
def test_random_ids(call_id):
    assert is_random(call_id, "get_user")


@pytest.mark.parametrize(
    "call_id",
    [
        "",
        "0",
        "call_0",
        "call_00000012",
        "gem_get_user_0",
        "functions.get_user:3",
        "toolcall12",
        "getUserById2",
        "call_1700000000",
    ],
)
def test_counted_and_derived_ids(call_id):
    assert not is_random(call_id, "get_user")
