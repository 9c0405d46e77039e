import email
import email.policy

import pytest
from aiosmtpd.controller import Controller

from tests.support.servers import free_port
from tests.support.story import loop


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


def test_a_message_is_cut_to_its_services_limit_and_keeps_its_link(start, receiver, monkeypatch):
    monkeypatch.setattr("apprise.plugins.custom_json.NotifyJSON.body_maxlen", 160)
    server = start(channels={"chat": {"type": "apprise", "url": receiver.url.replace("http", "json", 1)}})
    [alert] = server.send(loop()).alerts
    [message] = receiver.messages
    assert len(message["message"]) <= 160 and alert["url"] in message["message"]
