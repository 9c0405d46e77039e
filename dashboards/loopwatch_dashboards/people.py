"""Who may use the pages and the API."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

Role = Literal["viewer", "responder", "admin"]  # in order of increasing rights
THE_ADMIN = "the admin"  # user names can't contain a space, so this never clashes with one


@dataclass(frozen=True)
class Person:
    """A user of the pages and the API."""

    name: str
    role: Role
    token: str = field(repr=False)

    def has_role(self, needed: Role) -> bool:
        return get_args(Role).index(self.role) >= get_args(Role).index(needed)


class People:
    """The current users. If there are none, anyone who reaches the server on loopback is the admin."""

    def __init__(self, everyone: Iterable[Person] = (), in_slack: Mapping[str, Person] | None = None) -> None:
        self.replace(everyone, in_slack)

    def replace(self, everyone: Iterable[Person], in_slack: Mapping[str, Person] | None = None) -> None:
        """Takes effect from the next request, for tokens, sessions and Slack's buttons."""
        self.everyone = tuple(everyone)
        self.in_slack = in_slack  # by member ID; with None, any member of the app's workspace is a responder
