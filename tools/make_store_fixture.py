"""Writes a small store of today's format, and the API's answers on it, for later versions to be tested against.

Run it once for each new format, from the checkout: python -m tools.make_store_fixture
"""

import json
import tarfile
import tempfile
from contextlib import ExitStack
from pathlib import Path

from loopwatch.config.settings import Settings
from loopwatch.server.service import open_stores
from loopwatch_alerts.store.stores import SCHEMAS
from tests.support.recordings import DATA, load
from tests.support.timeline import Timeline

RUNS = ("cases/two-workers", "cases/unpriced-model", "recordings/autogen-otel-v2-events/loop")
NAME = f"format-{sum(map(len, SCHEMAS.values())) - len(SCHEMAS) + 1}"


def fill(server: Timeline) -> dict[str, object]:
    server.slack.status = 410
    server.send(*map(load, RUNS)).wait(60, every=10)
    alerts = server.alerts
    server.http.post(f"/api/alerts/{alerts[0]['id']}/acknowledge", json={"note": "Known."})
    server.http.post("/api/silences", json={"matchers": {"tool": "none"}, "duration": "3650d", "reason": "Kept."})
    paths = ["/api/stats", "/api/silences", "/api/tools?range=3650d", "/api/blind-spots?range=3650d"]
    for alert in alerts:
        paths += [f"/api/alerts/{alert['id']}", *(f"/api/traces/{alert['trace_id']}{part}" for part in ("", "/otlp"))]
    return {path: server.http.get(path).json() for path in paths}


def without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    (DATA / "stores").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        with ExitStack() as closing, Timeline(open_stores(Settings(data=Path(folder)), closing), {}) as timeline:
            answers = fill(timeline)
        with tarfile.open(DATA / "stores" / f"{NAME}.tar.xz", "x:xz") as archive:
            archive.add(folder, ".", filter=without_owner)
    (DATA / "stores" / f"{NAME}.json").write_text(json.dumps(answers) + "\n")
