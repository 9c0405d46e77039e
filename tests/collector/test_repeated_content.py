"""Text that spans repeat is stored once, comes back byte for byte, and goes with the last span that has it."""

import json
import random
from dataclasses import dataclass, field
from itertools import accumulate

import pytest
from msgspec.structs import replace

from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.model.span import Event, Span
from loopwatch_collector.store.content import ContentStore
from loopwatch_collector.store.content_deletions import delete_content
from loopwatch_collector.store.database import ms
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.pieces import MIN_SPAN_TO_CUT, PieceDictionary
from loopwatch_collector.store.rows import content_rows, encode
from loopwatch_collector.store.span_tables import CONTENT
from loopwatch_collector.store.upkeep import DAY
from tests.support.disks import disk_with_free
from tests.support.story import NOON, SECOND, Story
from tests.support.timeline import empty

RESOURCE = {"service.name": "shop"}


@pytest.fixture(params=["embedded_stores", "server_stores"])
def stores(request):
    return empty(request.getfixturevalue(request.param))


def prose(chance, size):
    """With characters of several bytes, so that cuts fall inside them, and some that JSON escapes."""
    return "".join(chance.choices('abcdefghijklmnopqrstuvwxyz    é漢🙂"\\\n', k=size))


def span_with(chance, **fields):
    start = NOON * SECOND + chance.randrange(10**12)
    trace_id, span_id, parent_id = (chance.randbytes(size).hex() for size in (16, 8, 8))
    return Span(trace_id, span_id, parent_id, "chat", start, start + 9, resource=RESOURCE, **fields)


def as_json(texts):
    return json.dumps([{"role": "user", "content": text} for text in texts])


def flattened(texts):
    return {f"llm.input_messages.{n}.message.content": text for n, text in enumerate(texts)}


def as_events(chance, texts):
    times = accumulate((chance.randrange(50_000) for _ in texts), initial=NOON * SECOND + chance.randrange(10**12))
    return tuple(Event("gen_ai.user.message", at, {"content": text}) for at, text in zip(times, texts, strict=False))


# Each gives the spans of one turn, from the texts so far. Every span has a trace of its own.
SHAPES = {
    "genai": lambda chance, texts: [span_with(chance, attributes={"gen_ai.input.messages": as_json(texts)})],
    "openinference": lambda chance, texts: [
        span_with(chance, attributes={"input.value": as_json(texts), **flattened(texts), "tokens": len(texts)})
    ],
    "chain spans": lambda chance, texts: [
        span_with(chance, attributes={"input.value": repr(texts[:-1]), "step": step, "output.value": repr(texts)})
        for step in range(3)
    ],
    "one growing text": lambda chance, texts: [span_with(chance, attributes={"ai.prompt": " ".join(texts)})],
    "span events": lambda chance, texts: [span_with(chance, events=as_events(chance, texts))],
    "log records": lambda chance, texts: [span_with(chance, is_log=True, body={"content": text}) for text in texts],
}


def encoded(spans):
    return [encode(spans, read_facts(Hasher(), spans))]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_text_is_stored_about_once_however_it_is_repeated(shape):
    chance, dictionary, texts, stored = random.Random(1), PieceDictionary(), [], []
    for _ in range(40):
        texts.append(prose(chance, 3000))
        rows = content_rows(encoded(SHAPES[shape](chance, texts)), dictionary)
        # Each log record has a row for its own id and time, which no other record has.
        stored.append(sum(len(row.text) for row in rows if not (row.owner.is_log and row.pieces)))
    assert 0 < sum(stored) <= 5 * sum(stored[:10])


@dataclass
class Model:
    """Stores spans as two servers would, and knows which should be there."""

    stores: object
    now: float = NOON
    dictionaries: list = field(default_factory=lambda: [PieceDictionary(), PieceDictionary()])
    kept: dict = field(default_factory=dict)  # by trace id: the span, and when it was received
    sent: set = field(default_factory=set)

    def insert(self, spans, server=0):
        self.now += 1
        self.sent |= {span.trace_id for span in spans}
        self.stores.spans.insert(encoded(spans), self.now, self.dictionaries[server])
        self.kept |= {span.trace_id: (span, self.now) for span in spans}

    def erase(self, trace_id):
        delete_content(self.stores.database, "trace_id = {id:String}", id=trace_id)
        self.kept.pop(trace_id, None)

    def expire(self, before):
        self.stores.upkeep.delete_before({CONTENT: ms(before)})
        self.kept = {trace_id: (span, at) for trace_id, (span, at) in self.kept.items() if at >= before}

    def check(self):
        database, expected = self.stores.database, {trace_id: span for trace_id, (span, _) in self.kept.items()}
        content = ContentStore(database)
        downloaded = [span for portion in content.read(content.list_of(self.sent)) for span in portion]
        for spans in (self.stores.spans.content_of(self.sent), downloaded):
            assert {span.trace_id: span for span in spans} == expected and len(spans) == len(expected)
        viewed = database.rows("SELECT TraceId, SpanAttributes, `Events.Attributes` FROM otel_traces ORDER BY TraceId")
        assert [tuple(row.values()) for row in viewed] == [
            (trace_id, {k: str(v) for k, v in span.attributes.items()}, [event.attributes for event in span.events])
            for trace_id, span in sorted(expected.items())
            if not span.is_log
        ]

    def check_that_nothing_else_is_stored(self):
        unused = """SELECT count() FROM span_content WHERE span_id = '' AND (dictionary, number) NOT IN (
            SELECT dictionary, arrayJoin(pieces) FROM span_content)"""
        assert self.stores.database.value(unused) == 0
        owners = self.stores.database.rows("SELECT DISTINCT trace_id FROM span_content")
        assert {row["trace_id"] for row in owners} == self.kept.keys()


def before_next_content_insert(monkeypatch, database, action):
    insert = database.insert_native

    def interrupted(table, *arguments):
        if table == "span_content":
            monkeypatch.undo()
            action()
        insert(table, *arguments)

    monkeypatch.setattr(database, "insert_native", interrupted)


def fail():
    raise StoreError("the store went away")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_any_history_of_inserts_failures_and_deletions_leaves_exactly_the_right_spans(stores, seed, monkeypatch):
    chance, model = random.Random(seed), Model(stores)
    system_prompt = prose(chance, MIN_SPAN_TO_CUT)
    runs = [(SHAPES[shape], [system_prompt]) for shape in chance.sample(sorted(SHAPES), 3)]
    for _ in range(18):
        shape, texts = chance.choice(runs)
        texts.append(prose(chance, chance.choice([10, 700, 5000])))
        spans, server = shape(chance, texts), chance.randrange(2)
        if chance.random() < 0.2:
            before_next_content_insert(monkeypatch, stores.database, fail)
            with pytest.raises(StoreError, match="went away"):
                model.insert(spans, server)
        model.insert(spans, server)
        match chance.randrange(10):
            case 0 | 1:
                model.erase(chance.choice(list(model.kept)))
            case 2:
                model.expire(chance.choice([at for _, at in model.kept.values()]))
            case 3:
                model.now += DAY
            case 4:
                model.dictionaries[server] = PieceDictionary()  # a restart
    model.check()
    model.check_that_nothing_else_is_stored()


def turns_of_one_run(count):
    chance, texts = random.Random(2), []
    return [SHAPES["genai"](chance, texts := [*texts, prose(chance, MIN_SPAN_TO_CUT)])[0] for _ in range(count)]


def test_a_deletion_between_the_choice_of_pieces_and_their_insert_costs_no_text(stores, monkeypatch):
    model, (first, second) = Model(stores), turns_of_one_run(2)
    model.insert([first])
    before_next_content_insert(monkeypatch, stores.database, lambda: model.erase(first.trace_id))
    model.insert([second])
    model.check()


def test_two_deletions_at_once_cost_a_third_span_no_text(stores, monkeypatch):
    model, spans = Model(stores), turns_of_one_run(3)
    for span in spans:
        model.insert([span])
    delete = stores.database.delete

    def delete_after_the_other(*arguments, **parameters):
        monkeypatch.undo()
        model.erase(spans[0].trace_id)  # it hands its pieces to the last span, which is about to go
        delete(*arguments, **parameters)

    monkeypatch.setattr(stores.database, "delete", delete_after_the_other)
    model.erase(spans[2].trace_id)
    model.check()
    model.erase(spans[2].trace_id)  # the next sweep
    model.check()
    model.check_that_nothing_else_is_stored()


@pytest.mark.parametrize("stores", ["embedded_stores"], indirect=True)
def test_a_nearly_full_disk_drops_the_part_that_later_spans_have_their_text_in(stores):
    model = Model(stores)
    for span in turns_of_one_run(2):
        model.insert([span])
    with disk_with_free(stores, lambda: 8 * 2**20):
        model.expire(model.now)
    model.check()
    model.check_that_nothing_else_is_stored()


@pytest.mark.parametrize("kind", ["trace", "service"])
def test_a_server_stores_a_shared_prompt_once_and_erasing_its_first_run_takes_only_that_runs_text(start, kind):
    server, chance = start(), random.Random(3)
    shared, private = chance.randbytes(20_000).hex(), "my private question "
    first, second = (
        Story(service).user(shared).user(own * 300).call().finish()
        for service, own in (("gone", private), ("kept", "another question "))
    )
    server.send(first).send(second)
    database = server.stores.database
    assert database.value("SELECT sum(length(span)) FROM span_content") < 1.5 * len(shared)
    erased = server.http.post("/api/erase", json={"kind": kind, "name": first.trace_id if kind == "trace" else "gone"})
    assert erased.json()["traces"] == 1
    assert private.encode() not in database.raw("SELECT * FROM span_content", "TabSeparated")
    later = replace(second.spans[0], span_id="a" * 16)
    server.post([later])
    stored = server.stores.spans.content_of([second.trace_id])
    assert {span.span_id: span for span in stored} == {span.span_id: span for span in [*second.spans, later]}
