"""The optional note on an action, such as acknowledging an alert."""

from typing import Annotated

from fastapi import Depends, Request
from pydantic import BaseModel, Field

from loopwatch_dashboards.queries.errors import Invalid
from loopwatch_dashboards.web.login import local_path

MAX_NOTE_LENGTH = 1000


class Note(BaseModel):
    note: str = Field("", max_length=MAX_NOTE_LENGTH)


async def _form_note(request: Request) -> str:
    form = await request.form()
    note = str(form.get("note") or form.get("reason") or "")
    request.state.typed = {"note": note, "back": local_path(str(form.get("back", "/")))}  # for the page of a refusal
    if len(note) > MAX_NOTE_LENGTH:
        raise Invalid(f"A note can have at most {MAX_NOTE_LENGTH:,} characters.")
    return note


FormNote = Annotated[str, Depends(_form_note)]
