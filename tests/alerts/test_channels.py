"""What holds for every channel. Each has its own tests in channels/."""

import logging

import pytest

from loopwatch_alerts.notify.channels.settings import ChannelSettings
from tests.support.servers import free_port, python
from tests.support.story import loop

SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"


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


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"type": "pigeon"}, "'slack', 'webhook', 'apprise'"),
        ({"type": "slack", "secret_env": "SECRET"}, "only a webhook takes secret_env"),
        ({"type": "webhook", "secret_env": "SECRET", "secret": SECRET}, "at most one"),
        ({"type": "apprise", "url_env": "URL"}, "exactly one"),
    ],
)
def test_a_channel_takes_only_its_own_settings(given, cause):
    with pytest.raises(ValueError, match=cause):
        ChannelSettings(url="http://127.0.0.1/", **given)


def test_settings_can_be_read_without_the_servers_libraries():
    loaded = python("-c", "import sys, loopwatch_alerts.notify.channels.settings; print(*sys.modules)").stdout.split()
    assert not {"httpx", "apprise", "standardwebhooks", "clickhouse_connect"} & set(loaded)
