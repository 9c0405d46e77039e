"""The kinds of notification that a channel can be sent."""

from typing import Literal

Kind = Literal["alert", "tenfold", "retraction", "blind_spot", "test", "summary", "resolve"]
