"""Crashes, outages, full disks and oversized input, on real servers."""

import gzip
import hashlib
import json
import random
import resource
import shutil
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from loopwatch_collector.otlp.to_json import write_document
from loopwatch_collector.store.errors import StoreError
from tests.support.clickhouse_front import running_front
from tests.support.recordings import DATA
from tests.support.servers import Server, eventually, free_port, loopwatch
from tests.support.story import loop, spans_of

MEBIBYTE = 2**20


class Senders:
    """Send loops until the server is gone, and remember which were acknowledged."""

    def __init__(self, server):
        self.acknowledged, self._stories = [], iter([[loop() for _ in range(size)] for size in [1, 5, 40] * 60])
        self._threads = [threading.Thread(target=self._send, args=[server.url]) for _ in range(3)]
        for thread in self._threads:
            thread.start()
        eventually(lambda: len(self.acknowledged) > 40)

    def _send(self, url):
        with suppress(httpx.TransportError), httpx.Client(trust_env=False, timeout=60) as client:
            for stories in self._stories:
                if client.post(f"{url}/v1/traces", json=write_document(spans_of(*stories))).status_code == 200:
                    self.acknowledged += [story.trace_id for story in stories]

    def join(self):
        for thread in self._threads:
            thread.join()
        return self.acknowledged


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
def test_kill_9_under_load_loses_no_acknowledged_span_and_no_alert(tmp_path, receiver):
    chance, acknowledged = random.Random(0), set()
    with Server(tmp_path, LOOPWATCH_WEBHOOK_URL=receiver.url) as server:
        for _ in range(3):
            senders = Senders(server)
            time.sleep(chance.uniform(0, 1.2))
            children = psutil.Process(server.process.pid).children()
            server.kill()
            acknowledged.update(senders.join())
            eventually(lambda children=children: all(map(is_gone, children)))
            server.start()
        eventually(lambda: acknowledged <= {alert["trace_id"] for alert in receiver.alerts})
        eventually(lambda: len(server.alerts()) * 8 == server.get("/api/stats")["spans"])
        assert len({alert["id"] for alert in receiver.alerts}) == len({alert["trace_id"] for alert in receiver.alerts})
        assert {alert["count"] for alert in server.alerts()} == {3}
        assert server.get("/healthz")["problems"] == []


@pytest.mark.slow
def test_shutdown_stores_judges_and_delivers_what_it_took(tmp_path, receiver):
    with Server(tmp_path, LOOPWATCH_WEBHOOK_URL=receiver.url) as server:
        senders = Senders(server)
        assert server.stop() == 0
        assert set(senders.join()) <= {alert["trace_id"] for alert in receiver.alerts}
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_two_receivers_and_one_engine_share_a_server_through_an_outage(tmp_path, receiver):
    port, story = free_port(), loop()
    with ExitStack() as servers:
        with running_front(tmp_path / "front", port) as url:
            shared = {"LOOPWATCH_CLICKHOUSE_URL": url, "LOOPWATCH_WEBHOOK_URL": receiver.url}
            engine = servers.enter_context(Server(tmp_path / "engine", **shared))
            one, other = (servers.enter_context(Server(tmp_path / name, "--no-engine", **shared)) for name in "ab")
            for each, spans in ((one, story.spans[::2]), (other, story.spans[1::2]), (one, story.spans[:3])):
                each.http.post("/v1/traces", json=write_document(spans)).raise_for_status()
            eventually(lambda: receiver.alerts)
            assert [each.get("/api/stats")["spans"] for each in (engine, one, other)] == [8, 8, 8]
        refused = one.send(later := loop())
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert engine.http.get("/healthz").json()["problems"] == ["the store does not answer"]
        assert (
            engine.http.get("/").status_code,
            engine.http.get("/metrics").status_code,
            one.http.get("/metrics").status_code,
        ) == (503, 200, 200)
        with running_front(tmp_path / "front", port):
            assert one.send(later).status_code == 200
            eventually(lambda: len(receiver.alerts) > 1)
            assert [alert["trace_id"] for alert in receiver.alerts] == [story.trace_id, later.trace_id]
        assert not one.data.exists()
        assert "p4ss" not in engine.log + one.log + refused.text and "Traceback" not in engine.log


def test_a_nearly_full_disk_refuses_writes_until_there_is_room(start, monkeypatch):
    server, real = start().send(loop()), shutil.disk_usage
    parts = "SELECT count() FROM system.parts WHERE table = 'span_facts' AND active"
    server.post(loop())
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda path: real(path)._replace(free=MEBIBYTE))
        server.stores.upkeep.guard_disk()
        response = server.http.post("/v1/traces", json=loop().otlp())
        assert (response.status_code, response.json()["message"]) == (
            503,
            "the disk has 1 MB free, under the floor of 16 MB",
        )
        assert server.http.get("/healthz").json() == {"status": "unhealthy", "problems": ["the disk is nearly full"]}
        assert server.http.post("/api/erase", json={"kind": "service", "name": "shop"}).status_code == 503
        with pytest.raises(StoreError, match="Cancelled merging"):
            server.stores.database.command("OPTIMIZE TABLE span_facts FINAL")
        assert server.get("/api/stats") == {"spans": 16}
    server.stores.upkeep.guard_disk()
    server.stores.database.command("OPTIMIZE TABLE span_facts FINAL")
    assert server.stores.database.value(parts) == 1
    assert len(server.send(loop()).hook.alerts) == 3


@pytest.mark.slow
def test_the_folder_is_private_erased_spans_leave_it_and_broken_parts_show(tmp_path):
    (tmp_path / "config.xml").write_text("<not what chDB wants")
    with Server(tmp_path, TMPDIR=tmp_path / "elsewhere") as server:
        (tmp_path / "elsewhere").mkdir()
        gone = loop()
        server.send(gone)
        eventually(lambda: server.get("/api/traces")["traces"])
        before = set(server.data.rglob("data.bin"))
        held = {path for path in before if gone.trace_id.encode() in path.read_bytes()}
        server.http.post("/api/erase", json={"kind": "trace", "name": gone.trace_id}).raise_for_status()
        server.send(loop())
        assert server.data.stat().st_mode & 0o777 == 0o700
        assert not list((tmp_path / "elsewhere").iterdir())
        assert held
        eventually(lambda: not any(path.exists() for path in held), 90)
        server.stop()

        (server.data / "tmp" / "left-by-a-crash").write_text("spans")
        for path in server.data.rglob("data.bin"):
            if (
                "span" in (path.parent / "columns.txt").read_text()
                and "start_ns` UInt64\n`span`" in (path.parent / "columns.txt").read_text()
            ):
                path.write_bytes(b"")
        response = server.start().http.get("/healthz")
        assert response.status_code == 503 and "broken parts" in response.text
        assert not (server.data / "tmp" / "left-by-a-crash").exists()


@pytest.mark.slow
def test_a_backup_restores_whole_in_another_place(tmp_path):
    with Server(tmp_path / "old") as old:
        old.send(story := loop())
        [alert] = eventually(old.alerts)
        old.stop()
    (tmp_path / "new" / "data").mkdir(parents=True)
    subprocess.run(["tar", "-czf", tmp_path / "backup.tar.gz", "-C", old.data, "."], check=True)
    shutil.rmtree(old.data)
    subprocess.run(["tar", "-xzf", tmp_path / "backup.tar.gz", "-C", tmp_path / "new" / "data"], check=True)
    with Server(tmp_path / "new") as new:
        assert new.get(f"/api/alerts/{alert['id']}")["calls"][0]["told"] == "Nothing found."
        assert new.get(f"/api/traces/{story.trace_id}")["llm_calls"] == 4


def unpack(version, folder):
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-xJf", DATA / "stores" / f"{version}.tar.xz", "-C", folder], check=True)
    return json.loads((DATA / "stores" / f"{version}.json").read_text())


def assert_holds(found, expected):
    """A later version may add fields."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value)
    elif isinstance(expected, list):
        for one, other in zip(found, expected, strict=True):
            assert_holds(one, other)
    else:
        assert found == expected


OLDEST_FORMAT, *LATER_FORMATS = sorted(path.stem for path in (DATA / "stores").glob("*.json"))


@pytest.mark.parametrize("version", [OLDEST_FORMAT, *(pytest.param(v, marks=pytest.mark.slow) for v in LATER_FORMATS)])
def test_a_store_of_each_released_format_opens_whole(tmp_path, version):
    answers = unpack(version, tmp_path / "data")
    forever = {f"LOOPWATCH_RETENTION__{kind}_DAYS": 36_500 for kind in ("CONTENT", "FACTS")}
    with Server(tmp_path, LOOPWATCH_PUBLIC_URL="http://localhost:4318", **forever) as server:
        for path, expected in answers.items():
            if expected.get("acknowledged"):  # its problem has no other alert, and so is acknowledged with it
                expected["problem_state"] = "acknowledged"
            assert_holds(server.http.get(path).json(), expected)
        problems = {each["id"]: each["alert_count"] for each in server.get("/api/problems")["problems"]}
        assert problems == Counter(each["problem_id"] for each in server.alerts() if each["state"] != "retracted")
        totals = server.http.get("/api/overview?range=3650d").json()["totals"]
        assert 0 < totals["wasted_usd"] < totals["spend_usd"]
        [taken] = server.alerts(state="acknowledged")
        assert [each["note"] for each in server.get(f"/api/alerts/{taken['id']}")["history"]] == ["Known."]
        [problem] = server.get("/api/problems", state="acknowledged")["problems"]
        assert (problem["id"], problem["needs_someone"]) == (taken["problem_id"], False)
        by = answers[f"/api/alerts/{taken['id']}"]["acknowledgement"].get("by")
        assert (problem["acknowledgement"]["by"], problem["acknowledgement"]["note"]) == (by, "Known.")
        server.send(story := loop())
        eventually(lambda: server.alerts()[0]["trace_id"] == story.trace_id or server.alerts(service="shop"))


def test_a_store_from_a_newer_version_is_refused_untouched(tmp_path):
    def fingerprint():
        return {path: path.is_file() and hashlib.sha256(path.read_bytes()).digest() for path in tmp_path.rglob("*")}

    unpack("format-1", tmp_path / "data")
    (tmp_path / "data" / "format.json").write_text('{"spans": 99, "alerts": 1}')
    before = fingerprint()
    done = loopwatch("serve", "--data", tmp_path / "data", "--port", free_port(), "--grpc-port", 0)
    assert done.returncode == 2 and "newer Loopwatch" in done.stderr
    assert fingerprint() == before


def framed(number, data):
    size, length = len(data), bytearray()
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + data


@pytest.mark.slow
def test_input_past_a_limit_is_refused_under_a_memory_cap(tmp_path):
    story = loop()
    story.spans[0].attributes["document"] = "x" * (16 * MEBIBYTE + 1)
    long_attribute = story.otlp()
    endless_array = framed(9, framed(2, framed(5, b"\n\0" * (30 * MEBIBYTE))))
    requests = [
        ("json", lambda: gzip.compress(b" " * 64 * MEBIBYTE, 1) * 40, "gzip", 413, "64 MiB"),
        ("json", lambda: (b" " * MEBIBYTE for _ in range(65)), "", 413, "64 MiB"),
        ("json", lambda: b'{"resourceSpans":[' + b"{}," * (20 * MEBIBYTE) + b"{}]}", "", 413, "4,000,000 values"),
        (
            "json",
            lambda: b'{"resourceSpans":[{"scopeSpans":[{"spans":[' + b"{}," * 200_000 + b"{}]}]}]}",
            "",
            413,
            "100,000 spans",
        ),
        ("x-protobuf", lambda: framed(1, framed(2, b"\x12\0" * (30 * MEBIBYTE))), "", 413, "100,000 spans"),
        ("x-protobuf", lambda: framed(1, framed(2, framed(2, endless_array))), "", 413, "4,000,000 values"),
        ("json", lambda: json.dumps(long_attribute), "", 200, "{}"),  # taken, with its text cut
    ]
    with Server(tmp_path) as server:
        server.http.post("/v1/traces", json=write_document(spans_of(*(loop() for _ in range(60)))))  # starts a reader
        process = psutil.Process(server.process.pid)
        for each in (process, *process.children()):
            cap = each.memory_info().data + 768 * MEBIBYTE
            each.rlimit(resource.RLIMIT_DATA, (cap, cap))
        for kind, body, encoding, status, cause in requests:
            headers = {"Content-Type": f"application/{kind}", "Content-Encoding": encoding}
            response = server.http.post("/v1/traces", content=body(), headers=headers)
            assert response.status_code == status and cause in response.text
        trace = server.get(f"/api/traces/{story.trace_id}")
        assert (trace["llm_calls"], len(trace["tool_calls"])) == (4, 3)
        assert server.get("/healthz")["status"] == "ok"
