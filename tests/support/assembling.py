"""Assembles spans into a run, without applying any rule."""

from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.runs.assembly import assemble, gather
from loopwatch_collector.runs.prices import PriceList

PRICES = PriceList()


def run_of(spans):
    return assemble(gather(read_facts(Hasher(), spans)), PRICES)
