"""Silences."""

import secrets
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import RedirectResponse
from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict, Field

from loopwatch_alerts.model.silences import LABELS, Label, Silence
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.access import local_path
from loopwatch_dashboards.pages.shapes import Json
from loopwatch_dashboards.scope import duration
from loopwatch_dashboards.site import CurrentSite

router = APIRouter(tags=["Silences"])


class NewSilence(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, str_max_length=1000)

    matchers: dict[Label, str] = Field(description="All must match. `*` stands for any text.")
    duration: str = Field(examples=["2h"])
    reason: str


def _shown(silence: Silence) -> Json:
    times = {"created_at": timestamp(silence.created), "expires_at": timestamp(silence.expires)}
    return {"id": silence.id, "matchers": silence.matchers, "reason": silence.reason} | times


@router.get("/api/silences")
def silences(site: CurrentSite) -> Json:
    """Those in force, the soonest to expire first."""
    active = (each for each in site.stores.silences.all(site.now).values() if each.is_in_force(site.now))
    return {"silences": [_shown(each) for each in sorted(active, key=lambda each: each.expires)]}


@router.post("/api/silences", status_code=201)
def add_silence(site: CurrentSite, wanted: NewSilence) -> Json:
    """Holds matching alerts back from every channel until it expires."""
    matchers = {name: pattern for name, pattern in wanted.matchers.items() if pattern}
    if not matchers:
        raise HTTPException(400, "A silence needs a matcher. To silence everything, match the service '*'.")
    if not wanted.reason:
        raise HTTPException(400, "A silence needs a reason.")
    rule = matchers.get("rule", "*")
    if "*" not in rule and rule not in site.alerting.rules:
        raise HTTPException(400, f"rule: no such rule; allowed: {', '.join(site.alerting.rules)}")
    now = site.now
    silence = Silence(secrets.token_hex(6), matchers, wanted.reason, now, now + duration(wanted.duration, "duration"))
    site.stores.silences.put(silence.id, silence, silence.expires)
    return _shown(silence)


@router.delete("/api/silences/{silence_id}")
def end_silence(site: CurrentSite, silence_id: str) -> Json:
    """Ends it now. The alerts that it held are then sent."""
    silence = site.stores.silences.get(silence_id)
    if not silence:
        raise HTTPException(404, "There is no such silence.")
    silence = replace(silence, expires=min(silence.expires, site.now))
    site.stores.silences.put(silence.id, silence, silence.expires)
    site.alerting.wake()
    return _shown(silence)


async def _fields(request: Request) -> dict[str, str]:
    return {name: value[:1000] for name, value in (await request.form()).items() if isinstance(value, str)}


@router.post("/silences", include_in_schema=False)
def add_form(site: CurrentSite, form: Annotated[dict[str, str], Depends(_fields)]) -> Response:
    matchers = {name: form.get(name, "") for name in LABELS}
    add_silence(site, NewSilence(matchers=matchers, duration=form.get("duration", ""), reason=form.get("reason", "")))
    return RedirectResponse(local_path(form.get("back", "/status#silences")), 303)


@router.post("/silences/{silence_id}/end", include_in_schema=False)
def end_form(site: CurrentSite, silence_id: str) -> Response:
    end_silence(site, silence_id)
    return RedirectResponse("/status#silences", 303)
