"""A pytest plugin that has the oldest ClickHouse run each SQL statement, without running it in hundreds of tests.

With LOOPWATCH_TEST_STATEMENTS set to a folder, each test leaves there the statements that it made. A later
`make test-lts` then leaves out a test of alerts or dashboards if others, which it keeps, make all of that test's.
"""

import json
import os
import re
import time
from hashlib import sha256
from pathlib import Path

import pytest

from loopwatch_collector.store.database import Database
from tests.support.clickhouse_front import LTS_ENGINE

FOLDER = os.environ.get("LOOPWATCH_TEST_STATEMENTS")
_VALUES = re.compile(r"(?:(?:'[^']*'|\b\d[\d.e+-]*\b)(?:, ?)?)+")
_made = set()


def _file_of(item):
    return Path(FOLDER, sha256(item.nodeid.encode()).hexdigest())


def _noting(method):
    def noted(database, sql, *arguments, **parameters):
        _made.add(sql)
        return method(database, sql, *arguments, **parameters)

    return noted


def pytest_configure():
    if FOLDER and not LTS_ENGINE:
        for name in "raw", "command", "insert", "insert_native":  # an insert is known by its table
            setattr(Database, name, _noting(getattr(Database, name)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    began = time.monotonic()
    try:
        return (yield)
    finally:
        made = _made.copy()
        _made.clear()
        if made:
            shapes = sorted({_VALUES.sub("?", sql) for sql in made})
            _file_of(item).write_text(json.dumps([time.monotonic() - began, shapes]))


@pytest.hookimpl(trylast=True)  # after `-k` has selected
def pytest_collection_modifyitems(items):
    if not (FOLDER and LTS_ENGINE):
        return
    of_queries = [item for item in items if {"alerts", "dashboards"} & {*item.nodeid.split("/")[1:2]}]
    spare = {item: json.loads(_file_of(item).read_text()) for item in of_queries if _file_of(item).exists()}
    missing = {shape for _, shapes in spare.values() for shape in shapes}
    while missing:
        best = max(spare, key=lambda item: len(missing.intersection(spare[item][1])) / (1 + spare[item][0]))
        missing.difference_update(spare.pop(best)[1])
    items[:] = [item for item in items if item not in spare]
