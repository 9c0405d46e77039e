"""JSON for programs, signed as Standard Webhooks describes."""

import json
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pydantic import SecretStr, model_validator

from loopwatch_alerts.notify.channels.channel import Audience, Channel, Notification
from loopwatch_alerts.notify.channels.common_settings import UrlSettings
from loopwatch_alerts.notify.channels.posting import check_url, post


class WebhookSettings(UrlSettings):
    TYPE = "webhook"

    secret: SecretStr | None = None
    secret_env: str | None = None
    secret_file: Path | None = None

    @model_validator(mode="after")
    def _has_one_secret(self) -> Self:
        if self.count_sources("secret") > 1:
            raise ValueError("give at most one of secret_env, secret_file and secret")
        return self

    def build(self) -> Channel:
        return Webhook(self.reveal("url"), self.reveal("secret") if self.count_sources("secret") else None)


class Webhook:
    audience: Audience = "programs"
    incident_scope = ""
    spacing = 0.0

    def __init__(self, url: str, secret: str | None) -> None:
        from standardwebhooks.webhooks import EmptyWebhookSecretError
        from standardwebhooks.webhooks import Webhook as Signer

        self._url = check_url(url)
        try:
            self._signer = Signer(secret) if secret else None
        except (ValueError, EmptyWebhookSecretError):
            raise ValueError(
                "the secret must be base64; make one with: echo whsec_$(openssl rand -base64 32)"
            ) from None

    def send(self, message: Notification) -> None:
        alerts = [alert.public(message.base_url) for alert in message.alerts]
        for alert in alerts:
            if excerpt := message.excerpts.get(alert["id"]):
                alert["content"] = asdict(excerpt)
                if not excerpt.new_in_prompt:
                    del alert["content"]["new_in_prompt"]
            if alert["id"] in message.regressions:
                alert["regression"] = True
            if stop := message.stops.get(alert["id"]):
                alert["stop"] = {"state": stop.progress, "by": stop.by}
        document: dict[str, Any] = {"kind": message.kind, "alerts": alerts}
        if message.blind_spots:
            document["blind_spots"] = [asdict(spot) for spot in message.blind_spots]
        body, now = json.dumps(document), datetime.now(UTC)
        headers = {"webhook-id": message.id, "webhook-timestamp": str(int(now.timestamp()))}
        if self._signer:
            headers["webhook-signature"] = self._signer.sign(message.id, now, body)
        post(self._url, body.encode(), headers)
