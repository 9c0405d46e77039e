"""The note that may come with an action."""

from typing import Annotated

from fastapi import Form
from pydantic import BaseModel, Field

LONGEST_NOTE = 1000
FormNote = Annotated[str, Form(max_length=LONGEST_NOTE)]


class Note(BaseModel):
    note: str = Field("", max_length=LONGEST_NOTE)
