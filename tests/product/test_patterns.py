"""Regular expressions that must work on every Python that Loopwatch installs on."""

import re

import pytest

from tests.support.servers import ROOT

POSSESSIVE_GROUP = re.compile(r"(?<!\\)\)(?:[*+?]|\{+[\d,]+\}+)\+")


@pytest.mark.parametrize("package", ["loopwatch", "collector", "alerts", "dashboards"])
def test_no_group_is_repeated_possessively(package):
    """Before 3.11.5, as in Debian 12, `(?:…)*+` goes on from where its last try failed. Write `(?>(?:…)*)`."""
    sources = {path: path.read_text() for path in (ROOT / package).rglob("*.py")}
    assert sources
    assert [path for path, source in sources.items() if POSSESSIVE_GROUP.search(source)] == []
