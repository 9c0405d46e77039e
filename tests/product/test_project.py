"""Packaging and deployment files."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.programs import program
from tests.support.recordings import DATA
from tests.support.servers import ROOT, free_port, loopwatch, run

pytestmark = pytest.mark.slow

UV = Path(sys.executable).with_name("uv")


def succeed(*command, **options):
    done = run(*command, timeout=400, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    succeed(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder)
    return next(folder.glob("*.whl"))


def install(folder, *requirements):
    if not (folder / "venv").exists():
        succeed(UV, "venv", "--python", sys.executable, folder / "venv")
    succeed(UV, "pip", "install", "--python", folder / "venv/bin/python", *requirements)
    return folder / "venv/bin"


def test_each_extra_is_enough_for_its_job_and_the_oldest_sdk_works(wheel, tmp_path, receiver):
    programs = install(tmp_path, wheel, "opentelemetry-sdk==1.45.*", "pytest")
    shutil.copy(ROOT / "tests/collector/test_processor.py", tmp_path)
    succeed(programs / "pytest", "-q", cwd=tmp_path)
    script = """import loopwatch
span = loopwatch.instrument().get_tracer("app").start_span("get")
span.set_attributes({"openinference.span.kind": "TOOL", "tool.name": "get", "input.value": "{}"})
span.end()
assert loopwatch.Guard().call("get", {}, lambda: 1) == 1"""
    assert succeed(programs / "python", "-c", script, cwd=tmp_path, LOOPWATCH_ENDPOINT=receiver.address).stderr == ""
    assert b"loopwatch.tool.args_hash" in receiver.requests[0].body
    check = [programs / "loopwatch", "check", DATA / "cases/three-repeats.json"]
    assert "pip install '.[cli]'" in run(*check, cwd=tmp_path).stderr

    install(tmp_path, f"{wheel}[cli]")
    assert "tool_loop" in run(*check, cwd=tmp_path).stdout
    assert not list(tmp_path.glob("venv/lib/*/site-packages/chdb"))
    for command, extra in (("serve", "server"), ("demo", "demo")):
        assert f"pip install '.[{extra}]'" in run(programs / "loopwatch", command, cwd=tmp_path).stderr


def test_the_demo_runs_from_a_wheel_and_posts_to_slack(wheel, tmp_path, receiver):
    programs = install(tmp_path, f"{wheel}[demo]", "--constraint", ROOT / "constraints.txt")
    theirs = {"LOOPWATCH_SLACK_WEBHOOK_URL": receiver.url, "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}
    output = succeed(programs / "loopwatch", "demo", "--once", "--port", free_port(), cwd=tmp_path, **theirs).stdout
    assert re.findall(r"ALERT (\w+)", output) == [
        "tool_loop",
        "duplicate_id",
        "cost_per_trace",
        "cost_regression",
        "agent_loop",
    ]
    assert "cause: chat_circle" in output
    assert "answered: Stopped by Loopwatch: this run broke a rule" in output
    assert "Dashboard: http://127.0.0.1" in output
    assert len(receiver.messages) == 5
    assert [path.name for path in tmp_path.iterdir()] == ["venv"]


def test_make_up_generates_secrets_for_a_compose_file_that_is_closed_by_default(tmp_path):
    compose = program("docker-compose")
    for name in ("Makefile", "docker-compose.yml", "Dockerfile"):
        shutil.copy(ROOT / name, tmp_path)
    assert "make up" in run(compose, "config", cwd=tmp_path).stderr

    (tmp_path / ".env").write_text("LOOPWATCH_PUBLIC_URL=https://loopwatch.example.com")
    printed = succeed("make", "up", "COMPOSE=true", cwd=tmp_path).stdout
    assert succeed("make", "up", "COMPOSE=true", cwd=tmp_path).stdout == printed
    services = json.loads(succeed(compose, "config", "--format", "json", cwd=tmp_path).stdout)["services"]
    variables = services["loopwatch"]["environment"]
    assert len(variables["LOOPWATCH_ADMIN_TOKEN"]) == 48 and variables["LOOPWATCH_ADMIN_TOKEN"] in printed
    assert (tmp_path / ".env").stat().st_mode & 0o777 == 0o600
    assert "ports" not in services["clickhouse"] and re.search(r":\d+\.\d+", services["clickhouse"]["image"])
    assert {port["host_ip"] for port in services["loopwatch"]["ports"]} == {"127.0.0.1"}
    assert all("healthcheck" in service for service in services.values())
    [mount] = services["loopwatch"]["volumes"]
    settings = Path(mount["source"], Path(variables["LOOPWATCH_CONFIG"]).relative_to(mount["target"]))
    assert mount["read_only"] and Path(mount["source"]).is_dir() and settings == tmp_path / "loopwatch.yaml"
    variables["LOOPWATCH_CONFIG"] = settings
    assert loopwatch("config", "check", cwd=tmp_path, LOOPWATCH_HOST="0.0.0.0", **variables).returncode == 0
