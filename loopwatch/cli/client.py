"""A running server's JSON API, for commands. Only one process can open the embedded store."""

import json
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import urlencode, urlsplit

from loopwatch.config.settings import Settings
from loopwatch.errors import UserError

TIMEOUT = 600  # a backtest or an erasure can read a month of data


class Api:
    def __init__(self, settings: Settings, url: str | None) -> None:
        self.url = (url or f"http://127.0.0.1:{settings.port}").rstrip("/")
        if urlsplit(self.url).scheme not in ("http", "https"):
            raise UserError("--url must begin with http:// or https://")
        self._token = settings.admin_token
        is_local = urlsplit(self.url).hostname in ("127.0.0.1", "localhost", "::1")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))

    def get(self, path: str, **query: Any) -> Any:
        return self.send("GET", f"{path}?{urlencode({name: value for name, value in query.items() if value})}")

    def send(self, method: str, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"}, method=method)
        if self._token:
            request.add_unredirected_header("Authorization", f"Bearer {self._token.get_secret_value()}")
        try:
            with self._opener.open(request, timeout=TIMEOUT) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            if error.code == 401:
                raise UserError(f"{self.url} wants its admin token; set LOOPWATCH_ADMIN_TOKEN to it") from None
            is_json = error.headers.get_content_type() == "application/json"
            raise UserError(
                json.load(error).get("detail") if is_json else f"{self.url} answered {error.code}"
            ) from None
        except OSError as error:
            cause = getattr(error, "reason", error)
            raise UserError(
                f"no server answers at {self.url} ({cause}); start 'loopwatch serve', or give --url"
            ) from None
        except ValueError:
            raise UserError(f"{self.url} is not a Loopwatch server") from None
