import email
import email.policy
import json
import logging

import pytest
from aiosmtpd.controller import Controller
from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.servers import free_port
from tests.support.story import Story, loop

SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"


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


def test_a_webhook_is_signed(start):
    [request] = start(webhook_secret=SECRET).send(loop()).hook.requests
    assert Webhook(SECRET).verify(request.body, request.headers)["alerts"][0]["rule"] == "tool_loop"
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(request.body.replace(b"shop", b"bank"), request.headers)


class Mailbox(list):
    refusal = None

    async def handle_DATA(self, server, session, envelope):
        if self.refusal:
            return self.refusal
        self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"


@pytest.fixture
def mailbox():
    box = Mailbox()
    smtp = Controller(box, "127.0.0.1", free_port())
    smtp.start()
    box.channel = {
        "type": "apprise",
        "url": f"mailto://127.0.0.1:{smtp.port}?from=loopwatch@example.com&to=oncall@example.com",
    }
    yield box
    smtp.stop()


def test_email_reaches_a_real_smtp_server_and_span_text_adds_no_header_or_markup(start, mailbox):
    server = start(channels={"mail": mailbox.channel})
    mailbox.refusal = "451 Try later"
    [alert] = server.send(loop(service="<b>shop</b>\r\nBcc: x@example.com")).alerts
    mailbox.refusal = None
    server.wait(2)
    [mail] = mailbox
    assert mail["Subject"].startswith("Tool loop in") and "Bcc" not in mail
    assert alert["url"] in mail.get_body(("plain",)).get_content()
    assert all("<b>" not in part.get_content() for part in mail.walk() if not part.is_multipart())


@pytest.mark.parametrize(("status", "state"), [(404, "failed"), (503, "pending"), (429, "pending")])
def test_apprise_errors_are_sorted_into_final_and_passing(start, receiver, status, state):
    receiver.status = status
    server = start(channels={"chat": {"type": "apprise", "url": receiver.url.replace("http", "json", 1)}})
    [alert] = server.send(loop()).alerts
    deliveries = {each["channel"]: each for each in server.get(f"/api/alerts/{alert['id']}")["deliveries"]}
    assert (deliveries["chat"]["state"], deliveries["chat"]["error"]) == (state, f"HTTP {status}")


def test_no_secret_reaches_a_log_an_error_the_api_or_the_store(start, receiver, caplog, tmp_path, monkeypatch):
    closed = f"127.0.0.1:{free_port()}"
    (tmp_path / "url").write_bytes(f"\ufeffhttp://{closed}/s3cr3tPath\r\n".encode())
    monkeypatch.setenv("CHAT_URL", f"json://user:s3cr3tPath@{closed}/s3cr3tPath")
    receiver.replies = [(400, {}, b"no route for /services/T000/s3cr3tPath")] * 2
    caplog.set_level(logging.DEBUG)
    channels = {
        "echoing": {"type": "slack", "url": receiver.url},
        "closed": {"type": "webhook", "url_file": tmp_path / "url", "secret": SECRET},
        "chat": {"type": "apprise", "url_env": "CHAT_URL"},
    }
    server = start(channels=channels).send(loop())
    tests = [server.http.post(f"/api/channels/{name}/test").json()["error"] for name in channels]
    assert tests == ["HTTP 400", "no answer (ConnectError)", "the service could not be reached, or refused the message"]
    stored = server.stores.database.raw("SELECT body FROM deliveries UNION ALL SELECT body FROM notes", "TSV").decode()
    everything = caplog.text + stored + "".join(map(server.page, ("/status", "/api/status", "/metrics")))
    assert "s3cr3tPath" not in everything and SECRET[6:] not in everything
