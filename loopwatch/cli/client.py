"""A client for a running server's JSON API.

Commands go through it because only one process can open the embedded store.
"""

import os
from typing import Any
from urllib.parse import urlencode, urlsplit

import requests
from pydantic import SecretStr

from loopwatch.config.settings import Settings, checked_token
from loopwatch.errors import UserError

TIMEOUT = 600  # a backtest or an erasure can read a month of data


class Api:
    """Sends authenticated requests, and turns any failure into a one-line UserError."""

    def __init__(self, settings: Settings, url: str | None) -> None:
        self.url = (url or f"http://127.0.0.1:{settings.port}").rstrip("/")
        if urlsplit(self.url).scheme not in ("http", "https"):
            raise UserError("--url must begin with http:// or https://")
        self._token = _user_token() or settings.admin_token
        self._session = requests.Session()
        self._session.trust_env = urlsplit(self.url).hostname not in ("127.0.0.1", "localhost", "::1")  # no proxy

    def get(self, path: str, **query: Any) -> Any:
        return self.send("GET", f"{path}?{urlencode({name: value for name, value in query.items() if value})}")

    def send(self, method: str, path: str, body: Any = None) -> Any:
        """A body in bytes is JSON already."""
        data, body = (body, None) if isinstance(body, bytes) else (None, body)
        try:
            response = self._session.request(
                method, self.url + path, data=data, json=body, auth=self._add_headers, timeout=TIMEOUT
            )
        except requests.RequestException as error:
            raise UserError(
                f"no server answers at {self.url} ({_root_cause(error)}); start 'loopwatch serve', or give --url"
            ) from None
        if response.status_code == 401:
            why = "refuses the token that it was given" if self._token else "wants a token"
            raise UserError(f"{self.url} {why}; set LOOPWATCH_TOKEN to yours, or LOOPWATCH_ADMIN_TOKEN")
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

    def _add_headers(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """Passed as `auth`, so that a .netrc can't replace the token.

        `requests` drops it on a redirect to another host.
        """
        request.headers["Content-Type"] = "application/json"
        if self._token:
            request.headers["Authorization"] = f"Bearer {self._token.get_secret_value()}"
        return request


def _user_token() -> SecretStr | None:
    given = os.environ.get("LOOPWATCH_TOKEN")
    try:
        return checked_token(SecretStr(given)) if given else None
    except ValueError as error:
        raise UserError(f"LOOPWATCH_TOKEN: {error}") from None


def _root_cause(error: BaseException) -> BaseException:
    """The innermost exception, such as "Connection refused", without the wrappers from `requests`."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
