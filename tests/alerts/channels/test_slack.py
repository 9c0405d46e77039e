import json

from tests.support.story import Story, loop


def test_a_slack_message_has_what_a_person_needs(start):
    server = start()
    [alert] = server.send(loop(service_version="1.2")).alerts
    text = json.dumps(server.slack.messages, ensure_ascii=False)
    for part in (
        "shop · 1.2",
        "search",
        "3 times",
        "no_progress",
        "$0.0007",
        "$0.0004",
        alert["advice"],
        alert["url"],
        alert["fix_url"],
    ):
        assert part in text
    assert f"/traces/{alert['trace_id']}" in text


def test_span_text_stays_text_and_within_slacks_limits(start):
    hostile = "<!channel> <https://example.com|*click*> " + "&" * 300
    server = start().send(*(Story(hostile).call(hostile, times=3).finish() for _ in range(9))).wait(301)
    assert len(server.slack.messages) == 2
    for message in server.slack.messages:
        assert "<!" not in json.dumps(message) and "<https://example" not in json.dumps(message)
        for block in message["blocks"]:
            limit = {"header": 150, "section": 3000}.get(block["type"])
            assert "text" not in block or 0 < len(block["text"]["text"]) <= limit
            assert len(block.get("fields", ())) <= 10 and all(
                len(field["text"]) <= 2000 for field in block.get("fields", ())
            )
