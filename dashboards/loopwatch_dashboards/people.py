"""Who may use the pages and the API."""

from collections.abc import Iterable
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

    def __init__(self, everyone: Iterable[Person] = ()) -> None:
        self.everyone = tuple(everyone)

    def replace(self, everyone: Iterable[Person]) -> None:
        """Takes effect from the next request, for both tokens and sessions."""
        self.everyone = tuple(everyone)
