"""Who may use the pages and the API."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

Role = Literal["viewer", "responder", "admin"]  # each may do all that those before it may
THE_ADMIN = "the admin"  # has a space, so no user can be named so


@dataclass(frozen=True)
class Person:
    name: str
    role: Role
    token: str = field(repr=False)

    def has_role(self, needed: Role) -> bool:
        return get_args(Role).index(self.role) >= get_args(Role).index(needed)


class People:
    """With nobody in it, whoever reaches the server on loopback is the admin."""

    def __init__(self, everyone: Iterable[Person] = ()) -> None:
        self.everyone = tuple(everyone)

    def replace(self, everyone: Iterable[Person]) -> None:
        """Holds from the next request on, for tokens and sessions alike."""
        self.everyone = tuple(everyone)
