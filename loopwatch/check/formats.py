"""A check's report as text for people, and as JUnit XML for CI."""

import re
from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from loopwatch.check.report import Report
from loopwatch.terminal import escape_controls
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.amounts import dollars, plural
from loopwatch_alerts.rules import RULES
from loopwatch_collector.model.run import total_cost


def _line(name: str, text: str) -> str:
    return f"  {name:<7}{escape_controls(text)}"


def describe(alert: Alert) -> str:
    lines = [escape_controls(f"{alert.rule} in {alert.service}: {alert.summary}")]
    if alert.cause:
        lines.append(_line("cause", f"{alert.cause}. {RULES[alert.rule].causes[alert.cause].evidence}"))
    if alert.clues:
        lines.append(_line("run", alert.diagnosis))
    if alert.advice:
        lines.append(_line("fix", alert.advice))
    if alert.since_turn:
        lines.append(_line("since", f"turn {alert.since_turn:,}"))
    if alert.cost_usd is not None:
        wasted = f", of which {dollars(alert.wasted_usd)} wasted" if alert.wasted_usd else ""
        lines.append(_line("cost", dollars(alert.cost_usd) + wasted))
    if alert.trace_id:
        lines.append(_line("trace", ", ".join(alert.trace_ids[:3]) + (" …" if len(alert.trace_ids) > 3 else "")))
    if alert.rule in RULES:
        lines.append(
            _line(
                "docs",
                f"docs/rules/{alert.rule}.md{f'#{alert.cause}' if alert.cause else ''} in Loopwatch's repository",
            )
        )
    return "\n".join(lines)


def as_text(report: Report) -> str:
    paragraphs = [describe(alert) for alert in report.alerts]
    for spot in report.blind_spots:
        paragraphs.append(
            f"{escape_controls(f'blind spot in {spot.service}: {spot.problem}')}\n{_line('fix', spot.fix)}"
        )
    turns = [turn for trace in report.traces for turn in trace.turns]
    cost, unpriced = total_cost(turns), sum(turn.unpriced for turn in turns)
    totals = [
        plural(len(report.traces), "trace"),
        plural(len(turns), "model call"),
        plural(sum(len(trace.tool_runs) for trace in report.traces), "tool call"),
        ("cost unknown" if cost is None else dollars(cost)) + (f" ({unpriced:,} unpriced)" if unpriced else ""),
    ]
    headline = plural(len(report.alerts), "alert") if report.alerts else "No alerts"
    return "\n\n".join([*paragraphs, f"{headline} in {', '.join(totals)}."])


def as_junit(report: Report, unchecked: str | None) -> str:
    """A suite for each service, a failed case for each alert, and a passing one for each trace without any.

    `unchecked` says why no loop could have been found, and is one more failed case.
    """
    suites: dict[str, list[Element]] = defaultdict(list)
    alerted = {trace_id for alert in report.alerts for trace_id in alert.trace_ids}
    for alert in report.alerts:
        name = " ".join(filter(None, (alert.rule, alert.tool, alert.trace_id)))
        case = Element("testcase", classname=_xml(alert.service), name=_xml(name))
        failure = SubElement(case, "failure", type=alert.rule, message=_xml(alert.summary))
        failure.text = "\n".join(map(_xml, describe(alert).splitlines()))
        suites[alert.service].append(case)
    for trace in report.traces:
        if trace.trace_id not in alerted:
            suites[trace.service].append(Element("testcase", classname=_xml(trace.service), name=trace.trace_id))
    for spot in report.blind_spots:
        case = Element("testcase", classname=_xml(spot.service), name=f"blind spot {spot.kind}")
        SubElement(case, "skipped", message=_xml(f"{spot.problem} {spot.fix}"))
        suites[spot.service].append(case)
    if unchecked:
        case = Element("testcase", classname="loopwatch", name="loops can be seen")
        SubElement(case, "failure", type="blind_spot", message=_xml(unchecked))
        suites["loopwatch"].append(case)
    root = Element("testsuites", _counts([case for cases in suites.values() for case in cases]), name="loopwatch")
    for service, cases in suites.items():
        SubElement(root, "testsuite", _counts(cases), name=_xml(service)).extend(cases)
    indent(root)
    document: bytes = tostring(root, "us-ascii", xml_declaration=True)
    return document.decode()


def _counts(cases: list[Element]) -> dict[str, str]:
    failures, skipped = (sum(case.find(tag) is not None for case in cases) for tag in ("failure", "skipped"))
    return {"tests": str(len(cases)), "failures": str(failures), "errors": "0", "skipped": str(skipped)}


def _xml(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "", escape_controls(text))
