import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.story import loop

SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"


def test_a_webhook_is_signed(start):
    [request] = start(webhook_secret=SECRET).send(loop()).hook.requests
    assert Webhook(SECRET).verify(request.body, request.headers)["alerts"][0]["rule"] == "tool_loop"
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(request.body.replace(b"shop", b"bank"), request.headers)
