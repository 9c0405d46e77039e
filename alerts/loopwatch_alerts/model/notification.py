"""What a channel can be told."""

from typing import Literal

Kind = Literal["alert", "tenfold", "retraction", "blind_spot", "test", "summary", "resolve"]
