import random

import pytest

from loopwatch_collector.extract.outcomes import read_outcome
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.identity.sketches import (
    MAX_MINHASHES,
    MAX_TEXT_LENGTH,
    MinhashPermutation,
    in_order,
    minhashes,
    sketch,
    words_of,
)
from loopwatch_collector.model.facts import ContentFacts, ToolCall


@pytest.mark.parametrize(
    ("one", "other"),
    [("Refund, please!", "refund please"), ("ВОЗВРАТ «заказа»", "возврат заказа"), ("退款。规则", "退款 规则")],  # noqa: RUF001
)
def test_case_and_punctuation_make_no_other_word(one, other):
    assert words_of(one.encode()) == words_of(other.encode()) != []


def test_the_share_of_marks_in_common_follows_the_share_of_words():
    chance, errors = random.Random(5), []
    for _ in range(200):
        size, share = chance.randint(5, 2000), chance.random()
        one = [chance.randbytes(6) for _ in range(size)]
        other = [word if at < share * size else chance.randbytes(6) for at, word in enumerate(one)]
        own = minhashes(sketch(one))
        assert len(own) <= MAX_MINHASHES
        errors.append(abs(len(own & minhashes(sketch(other))) / len(own) - share))
    assert sum(errors) / len(errors) < 0.09


def test_a_key_keeps_every_likeness_and_no_mark():
    chance, shuffle, other_shuffle = random.Random(6), MinhashPermutation(b"key"), MinhashPermutation(b"other")
    for _ in range(100):
        one, other = (sketch(chance.sample([b"%d" % n for n in range(60)], 20)) for _ in "ab")
        assert len(minhashes(shuffle(one)) & minhashes(shuffle(other))) == len(minhashes(one) & minhashes(other))
        assert len(minhashes(shuffle(one)) & minhashes(one)) <= 1
        assert len(minhashes(shuffle(one)) & minhashes(other_shuffle(one))) <= 1


def test_the_sketch_of_some_lines_begins_as_that_of_their_file_does_also_under_a_key():
    lines = [f"{one} calls {other} twice" for one in "abcdefghijklmnopqrst" for other in ("uv", "wx", "yz")]
    for hasher in (Hasher(), Hasher("key")):
        whole, part = (read_outcome(hasher, "\n".join(some)).phrases for some in (lines, lines[10:40]))
        shared = [minhash for minhash in in_order(whole) if minhash in minhashes(part)]
        assert len(shared) > 10 and tuple(shared) == in_order(part)[: len(shared)]


def test_sealing_twice_is_sealing_once():
    hasher, seal = Hasher(), Seal("token")
    call = ToolCall("a", "", hasher.arguments({"q": "my pin is 1234"}, whole=True), None, read_outcome(hasher, "1234"))
    once = seal.facts(ContentFacts(tool=call))
    assert once.tool.outcome.words != call.outcome.words
    assert seal.facts(once) == once


def test_a_text_past_the_limit_is_only_equal_or_not():
    outcome = read_outcome(Hasher(), "word " * MAX_TEXT_LENGTH)
    assert outcome.hash and not outcome.words and not outcome.phrases
