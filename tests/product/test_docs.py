"""The manual's examples work, its reference pages are complete, and its links lead somewhere."""

import inspect
import re

import pytest
import typer.main
import yaml

from loopwatch import Guard, instrument
from loopwatch.cli import app
from loopwatch.config.settings import Settings
from loopwatch_alerts.rules import RULES
from tests.support.servers import ROOT, loopwatch, python

DOCS = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def links(page):
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / (target or page.name)).resolve(), anchor) for target, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def blocks(language):
    pattern = rf"^```{language}\n(.*?)^```"
    return [
        pytest.param(text, id=page.stem) for page in DOCS for text in re.findall(pattern, page.read_text(), re.M | re.S)
    ]


OTHER_TOOLS_SETTINGS = re.compile(r"^(jobs|receivers|scrape_configs|litellm_settings):", re.M)


@pytest.mark.parametrize("text", [each for each in blocks("yaml") if not OTHER_TOOLS_SETTINGS.search(each.values[0])])
def test_the_settings_in_the_docs_are_valid(text):
    assert Settings.model_validate(yaml.safe_load(text)).model_fields_set


@pytest.mark.parametrize(
    "text", [block for block in blocks("python") if block.values[0].startswith("import loopwatch")]
)
def test_the_whole_programs_in_the_docs_run(text, tmp_path, receiver):
    assert python("-c", text, cwd=tmp_path, LOOPWATCH_ENDPOINT=receiver.address).stderr == ""


def test_the_example_settings_file_is_valid():
    secrets = {
        "ONCALL_SLACK_URL": "https://example.com",
        "TICKETS_URL": "https://example.com",
        "TICKETS_SECRET": "whsec_c2VjcmV0",
    }
    done = loopwatch(
        "config",
        "check",
        "examples/loopwatch.yaml",
        EMAIL_URL="mailto://smtp.example.com?from=a@example.com&to=b@example.com",
        **secrets,
    )
    assert done.stdout == "examples/loopwatch.yaml: valid, with 3 channels, 3 routes, 4 custom rules.\n", done.stderr


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_each_rule_has_a_page_with_every_cause_and_setting(rule):
    page = (ROOT / f"docs/rules/{rule.name}.md").read_text()
    assert re.findall(r"^### (\w+)$", page, re.M) == list(rule.causes)
    for key in type(getattr(Settings().rules, rule.name)).model_fields.keys() - {"enabled", "severity", "stop"}:
        assert key in page


NAMES_BY_PAGE = {
    "settings.md": Settings.model_fields,
    "commands.md": [f"loopwatch {command}" for command in typer.main.get_command(app).commands],
    "guard.md": inspect.signature(Guard).parameters,
    "instrument.md": inspect.signature(instrument).parameters,
}


@pytest.mark.parametrize("page", NAMES_BY_PAGE)
def test_a_reference_page_names_every_setting_command_or_argument(page):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in NAMES_BY_PAGE[page] if f"`{name}" not in text] == []


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        (page.name, path.name, anchor)
        for page in [*DOCS, ROOT / "CHANGELOG.md"]
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_every_page_is_in_an_index():
    listed = {path for page in DOCS if page.name == "README.md" for path, _ in links(page)}
    assert [page.name for page in DOCS[1:] if page.resolve() not in listed] == []
