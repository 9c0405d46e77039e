"""The optional note on an action, such as acknowledging an alert."""

from typing import Annotated

from fastapi import Form
from pydantic import BaseModel, Field

MAX_NOTE_LENGTH = 1000
FormNote = Annotated[str, Form(max_length=MAX_NOTE_LENGTH)]


class Note(BaseModel):
    note: str = Field("", max_length=MAX_NOTE_LENGTH)
