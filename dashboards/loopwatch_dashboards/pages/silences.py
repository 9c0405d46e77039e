"""Silences."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, ConfigDict, Field

from loopwatch_alerts.model.silences import LABELS, Matcher
from loopwatch_dashboards.actions.silences import Misspelt, begin_silence, expire_silence
from loopwatch_dashboards.queries.errors import Invalid
from loopwatch_dashboards.queries.misspellings import silenceable_rules
from loopwatch_dashboards.queries.silences import silences_in_force
from loopwatch_dashboards.web.login import local_path
from loopwatch_dashboards.web.parameters import CurrentSite, Who
from loopwatch_dashboards.web.rendering import as_json, render
from loopwatch_dashboards.web.roles import open_to
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Silences"])


class NewSilence(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, str_max_length=1000)

    matchers: dict[Matcher, str] = Field(description="All must match. `*` stands for any text.")
    duration: str = Field(examples=["2h"])
    reason: str
    force: bool = Field(False, description="Takes a name that looks like a slip for a known one.")


@router.get("/api/silences")
def silences(site: CurrentSite) -> Json:
    """Active silences, the soonest to expire first."""
    return as_json({"silences": silences_in_force(site)})


@router.post("/api/silences", status_code=201)
@open_to("responder")
def add_silence(site: CurrentSite, wanted: NewSilence, who: Who) -> Json:
    """Holds matching alerts back from every channel until it expires."""
    return as_json(begin_silence(site, wanted.matchers, wanted.duration, wanted.reason, who, wanted.force))


@router.delete("/api/silences/{silence_id}")
@open_to("responder")
def end_silence(site: CurrentSite, silence_id: str, who: Who) -> Json:
    """Ends it now. The alerts that it held are then sent."""
    return as_json(expire_silence(site, silence_id, who))


async def _fields(request: Request) -> dict[str, str]:
    return {name: value[:1000].strip() for name, value in (await request.form()).items() if isinstance(value, str)}


@router.post("/silences", include_in_schema=False)
@open_to("responder")
def add_silence_form(
    request: Request, site: CurrentSite, who: Who, form: Annotated[dict[str, str], Depends(_fields)]
) -> Response:
    matchers: dict[Matcher, str] = {name: form.get(name, "") for name in LABELS}
    length, reason = form.get("duration", ""), form.get("reason", "")
    back = local_path(form.get("back", "/status#silences"))
    try:
        begin_silence(site, matchers, length, reason, who, force="force" in form)
    except Invalid as error:
        typed: Json = {"matchers": matchers, "duration": length, "reason": reason, "back": back}
        why, meant = (error.hint, error.meant) if isinstance(error, Misspelt) else (str(error), {})
        return render(request, "silence.html", status=400, why=why, meant=meant, rules=silenceable_rules(site), **typed)
    return RedirectResponse(back, 303)


@router.post("/silences/{silence_id}/end", include_in_schema=False)
@open_to("responder")
def end_silence_form(site: CurrentSite, silence_id: str, who: Who) -> Response:
    expire_silence(site, silence_id, who)
    return RedirectResponse("/status#silences", 303)
