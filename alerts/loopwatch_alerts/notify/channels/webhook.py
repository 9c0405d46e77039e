"""JSON for programs, signed as Standard Webhooks describes."""

import json
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from standardwebhooks.webhooks import EmptyWebhookSecretError
from standardwebhooks.webhooks import Webhook as Signer

from loopwatch_alerts.notify.channels.channel import Message
from loopwatch_alerts.notify.channels.posting import check_url, post


class Webhook:
    for_people = False
    spacing = 0.0

    def __init__(self, url: str, secret: str | None) -> None:
        self._url = check_url(url)
        try:
            self._signer = Signer(secret) if secret else None
        except (ValueError, EmptyWebhookSecretError):
            raise ValueError(
                "the secret must be base64; make one with: echo whsec_$(openssl rand -base64 32)"
            ) from None

    def send(self, message: Message) -> None:
        alerts = [alert.public(message.base_url) for alert in message.alerts]
        for alert in alerts:
            if excerpt := message.excerpts.get(alert["id"]):
                alert["content"] = asdict(excerpt)
        document: dict[str, Any] = {"kind": message.kind, "alerts": alerts}
        if message.blind_spots:
            document["blind_spots"] = [asdict(spot) for spot in message.blind_spots]
        body, now = json.dumps(document), datetime.now(UTC)
        headers = {"webhook-id": message.id, "webhook-timestamp": str(int(now.timestamp()))}
        if self._signer:
            headers["webhook-signature"] = self._signer.sign(message.id, now, body)
        post(self._url, body.encode(), headers)
