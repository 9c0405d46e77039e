"""A running server's JSON API, for commands. Only one process can open the embedded store."""

from typing import Any
from urllib.parse import urlencode, urlsplit

import requests

from loopwatch.config.settings import Settings
from loopwatch.errors import UserError

TIMEOUT = 600  # a backtest or an erasure can read a month of data


class Api:
    def __init__(self, settings: Settings, url: str | None) -> None:
        self.url = (url or f"http://127.0.0.1:{settings.port}").rstrip("/")
        if urlsplit(self.url).scheme not in ("http", "https"):
            raise UserError("--url must begin with http:// or https://")
        self._token = settings.admin_token
        self._session = requests.Session()
        self._session.trust_env = urlsplit(self.url).hostname not in ("127.0.0.1", "localhost", "::1")  # no proxy

    def get(self, path: str, **query: Any) -> Any:
        return self.send("GET", f"{path}?{urlencode({name: value for name, value in query.items() if value})}")

    def send(self, method: str, path: str, body: Any = None) -> Any:
        try:
            response = self._session.request(method, self.url + path, json=body, auth=self._sign, timeout=TIMEOUT)
        except requests.RequestException as error:
            raise UserError(
                f"no server answers at {self.url} ({_first_cause(error)}); start 'loopwatch serve', or give --url"
            ) from None
        if response.status_code == 401:
            raise UserError(f"{self.url} wants its admin token; set LOOPWATCH_ADMIN_TOKEN to it")
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if not response.ok:
            detail = answer.get("detail") if isinstance(answer, dict) else None
            raise UserError(detail or f"{self.url} answered {response.status_code}")
        if answer is None:
            raise UserError(f"{self.url} is not a Loopwatch server")
        return answer

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """As `auth`, so that no .netrc replaces it. `requests` drops it on a redirect to another host."""
        request.headers["Content-Type"] = "application/json"
        if self._token:
            request.headers["Authorization"] = f"Bearer {self._token.get_secret_value()}"
        return request


def _first_cause(error: BaseException) -> BaseException:
    """Such as "Connection refused", without the layers that `requests` wraps round it."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
