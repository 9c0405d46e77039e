import codecs
import json
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from loopwatch.__main__ import main
from loopwatch.config.loading import load_settings
from loopwatch_collector.otlp.to_json import write_document
from tests.support.recordings import load, replay
from tests.support.servers import eventually, free_port, loopwatch
from tests.support.story import Story, loop


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs in an empty folder, and returns the exit status, the output and the error output."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["loopwatch", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return command


def saved(tmp_path, data, name="trace.json"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data.otlp()).encode())
    return name


def assert_one_line(result, cause):
    status, _, error = result
    assert (status, error.count("\n")) == (2, 1), error
    assert error.startswith("loopwatch: ") and cause in error


def test_check_says_what_happened_why_and_what_to_do(command, tmp_path):
    status, output, _ = command("check", saved(tmp_path, loop()))
    assert status == 1
    for part in (
        "search was called 3 times",
        "no_progress",
        "stop rule",
        "$0.0007, of which $0.0004 wasted",
        "1 alert in 1 trace",
    ):
        assert part in output
    assert command("check", saved(tmp_path, loop(2)))[:2] == (
        0,
        "No alerts in 1 trace, 3 model calls, 2 tool calls, $0.0005.\n",
    )


def test_span_text_cannot_drive_a_terminal_or_break_the_junit_file(command, tmp_path):
    name = saved(tmp_path, Story("sh\x1b[2Jop\n\u202e<&\0\uffff").call("\x07get", times=3))
    _, output, _ = command("check", name, saved(tmp_path, loop(2), "clean.json"), "--junit", "out/junit.xml")
    assert output.replace("\n", "").isprintable()
    suites = ElementTree.parse(tmp_path / "out/junit.xml").getroot()
    assert (suites.get("tests"), suites.get("failures"), suites.find(".//failure").get("type")) == (
        "2",
        "1",
        "tool_loop",
    )
    assert ElementTree.fromstring(command("check", name, "--format", "junit")[1]).get("failures") == "1"


SPANS = Story("café").call(times=3).finish().spans
TEXT = json.dumps(write_document(SPANS), ensure_ascii=False)
LINES = [json.dumps(write_document([span])) for span in reversed(SPANS)]
SAVED_AS = {
    "indented with Windows line ends": json.dumps(json.loads(TEXT), indent=2).replace("\n", "\r\n").encode(),
    "a byte-order mark": TEXT.encode("utf-8-sig"),
    "UTF-16 from PowerShell": TEXT.encode("utf-16"),
    "blank lines around": f"\n\n{TEXT}\n\n".encode(),
    "JSON Lines": "\r\n\r\n".join(LINES).encode(),
    "files joined with cat": b"".join(line.encode("utf-8-sig") for line in LINES),
    "an array": f"[{','.join(LINES)}]".encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_trace_file_as_people_save_it_gives_the_same_report(command, tmp_path, way):
    clean = command("check", "--format", "json", saved(tmp_path, TEXT.encode()))
    assert command("check", "--format", "json", saved(tmp_path, SAVED_AS[way])) == clean
    assert clean[0] == 1


def test_check_reads_protobuf_and_logs_in_any_order(command, tmp_path):
    spans = load("recordings/autogen-otel-v2-events/loop")
    traces = saved(tmp_path, encode_spans(replay(spans)).SerializeToString(), "trace.pb")
    logs = saved(tmp_path, json.dumps(write_document(span for span in spans if span.is_log)).encode())
    assert (command("check", "--allow-blind-spots", traces)[0], command("check", logs, traces)[0]) == (0, 1)


@pytest.mark.parametrize(
    ("attributes", "why"),
    [
        ({"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search"}, "arguments can't be seen"),
        ({"url.path": "/health"}, "saw no model or tool call"),
    ],
)
def test_check_fails_on_a_file_that_could_show_no_loop_unless_that_is_allowed(command, tmp_path, attributes, why):
    name = saved(tmp_path, Story().span("work", attributes).end())
    for form in "text", "json", "junit":
        status, _, error = command("check", name, "--format", form, "--junit", "junit.xml")
        assert status == 1 and why in error and "--allow-blind-spots" in error
        assert why in ElementTree.parse(tmp_path / "junit.xml").find(".//failure").get("message")
    status, output, error = command("check", name, "--allow-blind-spots", "--junit", "junit.xml")
    assert (status, "blind spot in shop" in output, error) == (0, True, "")
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("failures") == "0"


def test_check_passes_with_a_blind_spot_that_hides_no_loop(command, tmp_path):
    assert command("check", saved(tmp_path, loop(2, model="acme-7b")))[0] == 0


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"{}", "no spans"),
        (TEXT.encode()[:-9], "not JSON"),
        (b'{"rows": []}', "not a form of traces"),
        (TEXT.encode("cp1252"), "UTF-8"),
        (b"\x1f\x8b\x08", "not valid gzip"),
        (b"\x00\x00\x00\x09\x28\xb5\x2f\xfd", "zstd"),
        (b"\x00\x00\x00\x09\n", "cut short"),
        (b"[" * 100_000, "nested too deeply"),
        (TEXT.replace(SPANS[0].span_id, "zz").encode(), "spanId"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_exits_with_2_and_the_cause(command, tmp_path, data, cause):
    assert_one_line(command("check", saved(tmp_path, data)), cause)


def test_a_missing_or_huge_file_is_refused(command, tmp_path):
    assert_one_line(command("check", "nothing.json"), "nothing.json: No such file")
    with (tmp_path / "huge.json").open("wb") as file:
        file.write(b"\n\x12")
        file.truncate(2**30 + 1)
    assert_one_line(command("check", "huge.json"), "limit of 1 GiB")


YAML = "# café\nrules:\n  tool_loop:\n    repeats: 4\n  step_limit: off\ntools:\n  on:\n    polls: yes\nroutes:\n"


@pytest.mark.parametrize(
    "data",
    [
        YAML.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + YAML.encode(),
        YAML.encode("utf-16"),
        f"---\n{YAML}\n\n".encode(),
    ],
    ids=["Windows line ends", "a byte-order mark", "UTF-16", "a document mark"],
)
def test_a_settings_file_as_people_save_it_gives_the_same_settings(tmp_path, data):
    settings = load_settings(tmp_path / saved(tmp_path, data, "saved.yaml"))
    assert settings == load_settings(tmp_path / saved(tmp_path, YAML.encode(), "clean.yaml"))
    assert (settings.rules.tool_loop.repeats, settings.rules.step_limit.enabled, settings.tools["on"].polls) == (
        4,
        False,
        True,
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "rules: {tool_lop: {}}",
            "rules.tool_lop: unknown key (did you mean tool_loop?); allowed: tool_loop, agent_loop",
        ),
        ("services: {a: {tools: {b: {poll: 1}}}}", "services.a.tools.b.poll: unknown key (did you mean polls?)"),
        ("rules: {tool_loop: {repeats: 1}}", "rules.tool_loop.repeats: should be greater than or equal to 2"),
        ("rules: {step_limit: {severity: high}}", "'info', 'warning' or 'critical'"),
        ("rules: [tool_loop]", "rules: should hold keys; allowed: tool_loop"),
        ("rules:\n\ttool_loop: off", "line 2"),
        ("port: 1\nport: 2", "line 2: the key 'port' is given twice"),
        ("rules:\n  tool_loop:\u00a0off", "line 2: a no-break space"),
        ("redact: [ssn]", "redact: should hold keys; allowed: enabled, fields, patterns"),
        ("redact: {feilds: [ssn]}", "did you mean fields?"),
        ("just words", "key: value"),
        ("channels: {a: {type: slack}}", "channels.a: give exactly one of url_env"),
        ("channels: {a: {type: slack, url_env: NO_SUCH_VARIABLE}}", "NO_SUCH_VARIABLE is not set"),
        ("channels: {a: {type: slack, url: hooks.example.com/s3cr3t}}", "must begin with https://"),
        ("channels: {a: {type: slack, url: 'https://example.com/s3cr3t}}", "line 1"),
        ("channels: {a: {type: slack, url_env: 'https://example.com/s3cr3t'}}", "names no variable"),
        ("channels: {a: {type: apprise, url: 'nothing://s3cr3t'}}", "Apprise does not accept"),
        ("channels: {a: {type: slack, url: 'https://example.com', digest_every: 5}}", "such as 30s"),
        ("routes: [{channels: [pager]}]", "routes[0].channels: 'pager' is no channel"),
        ("routes: [{channels: [slack]}]", "LOOPWATCH_SLACK_WEBHOOK_URL"),
        ("custom_rules: [{name: a, trace: errors}]", "custom_rules[0]: 'above' is needed"),
        ("custom_rules: [{name: tool_loop, trace: errors, above: 1}]", "already the name"),
        ("host: 0.0.0.0", "needs both LOOPWATCH_INGEST_TOKEN and LOOPWATCH_ADMIN_TOKEN"),
        ("a: &a [x, x]\nb: &b [*a, *a]\nrules: [*b, *b]", "unknown key"),
    ],
)
def test_a_wrong_setting_is_one_line_that_names_it(command, tmp_path, text, cause):
    saved(tmp_path, text.encode(), "loopwatch.yaml")
    assert_one_line(result := command("config", "check"), cause)
    assert "s3cr3t" not in result[2]


def test_variables_win_over_the_file_and_are_named_when_wrong(command, tmp_path, monkeypatch):
    path = tmp_path / saved(tmp_path, b"port: 1\nrules: {tool_loop: {repeats: 4, rounds: 5}}", "loopwatch.yaml")
    monkeypatch.setenv("LOOPWATCH_RULES__TOOL_LOOP__REPEATS", "6")
    monkeypatch.setenv("LOOPWATCH_PORT", "2")
    monkeypatch.setenv("LOOPWATCH_SLACK_WEBHOOK_URL", "")
    settings = load_settings(path)
    assert (
        settings.port,
        settings.rules.tool_loop.repeats,
        settings.rules.tool_loop.rounds,
        settings.all_channels,
    ) == (2, 6, 5, {})
    assert load_settings(path, port=3).port == 3
    monkeypatch.setenv("LOOPWATCH_PORT", "http")
    assert_one_line(command("config", "check"), "LOOPWATCH_PORT: should be a valid integer")


@pytest.mark.slow
def test_serve_names_what_is_in_its_way(server, tmp_path):
    def serve(*arguments, **variables):
        done = loopwatch("serve", "--port", free_port(), "--grpc-port", 0, *arguments, cwd=tmp_path, **variables)
        return done.returncode, done.stdout, done.stderr

    assert_one_line(serve("--port", server.port), f"port {server.port}: address already in use")
    assert_one_line(serve("--grpc-port", server.grpc_port), "--grpc-port")
    assert_one_line(serve("--data", server.data), "in use by another Loopwatch process")
    assert_one_line(serve("--data", tmp_path / "what?"), "'?'")
    assert_one_line(serve("--no-engine"), "LOOPWATCH_CLICKHOUSE_URL")
    down = serve(LOOPWATCH_CLICKHOUSE_URL=f"http://user:s3cr3t@127.0.0.1:{free_port()}")
    assert_one_line(down, "can't use the ClickHouse server")
    assert "s3cr3t" not in down[2]


@pytest.mark.slow
def test_config_check_runs_the_sql(tmp_path):
    saved(tmp_path, b"custom_rules: [{name: mine, sql: SELECT cost FROM traces}]", "loopwatch.yaml")
    done = loopwatch("config", "check", cwd=tmp_path)
    assert_one_line((done.returncode, "", done.stderr), "custom rule 'mine': sql:")


def test_the_commands_that_go_through_the_api(command, server, monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPWATCH_URL", server.url)
    server.send(story := loop(service="[bold]shop"))
    [alert] = eventually(server.alerts)
    assert command("ack", alert["id"])[0] == 0
    assert all(
        part in command("alerts", "--since", "1h")[1] for part in (alert["id"], "acknowledged", "[bold]shop", "3 times")
    )
    assert command("alerts", "--state", "unacknowledged")[1].strip() == "No alerts."
    assert command("ack", alert["id"], "--undo")[0] == 0 and not server.alerts(state="acknowledged")
    for verb, state in ("ack", "acknowledged"), ("resolve", "resolved"), ("reopen", "open"):
        assert f"is {state}" in command("problems", verb, alert["problem_id"], "--note", f"[red]{verb}")[1]
        assert alert["problem_id"] in command("problems", "list", "--state", state)[1]
    assert "[red]resolve" in command("problems", "show", alert["problem_id"])[1]

    silence_id = command("silences", "add", "--tool", "search", "--for", "2h", "--reason", "a deploy")[1].split()[1]
    assert "tool=search" in command("silences", "list")[1]
    assert command("silences", "end", silence_id)[0] == 0
    assert command("silences", "list")[1].strip() == "No silences."

    eventually(lambda: server.hook.alerts)
    server.hook.replies = [(410, {}, b"")]
    assert command("channels", "test")[:2] == (1, "slack: delivered\nwebhook: HTTP 410\n")
    assert "webhook" in command("channels", "list")[1]
    assert command("channels", "retry", "webhook")[1] == "0 notifications will be sent again.\n"
    assert_one_line(command("channels", "test", "pager"), "this server has: slack, webhook")

    changed = b"rules: {tool_loop: {repeats: 4}, service_quiet: {after: 1h}}\n"
    changed += b"custom_rules: [{name: mine, trace: tool_calls, above: 1}]"
    eventually(lambda: server.get("/api/traces")["traces"])
    output = command("backtest", "--since", "7d", "--config", saved(tmp_path, changed, "new.yaml"))[1]
    assert "- tool_loop in [bold]shop" in output and "+ mine in [bold]shop" in output

    assert command("stop", alert["id"])[:2] == (0, "This run has already ended.\n")
    assert_one_line(command("stop", "nothing"), "no such alert")
    assert_one_line(command("pause", "[bold]shp"), "Did you mean '[bold]shop'?")
    assert "No guard is known to obey the pause of [bold]shop" in command("pause", "[bold]shop")[1]
    assert [pause["service"] for pause in server.get("/api/pauses")["pauses"]] == ["[bold]shop"]
    assert command("resume", "[bold]shop")[1] == "Resumed [bold]shop.\n"

    assert command("erase", "--trace", story.trace_id, "--yes")[1] == "Erased 1 trace and 1 alert.\n"
    assert_one_line(command("alerts", "--url", f"http://127.0.0.1:{free_port()}"), "no server answers")


def test_a_wrong_token_is_told_from_a_missing_one(command, monkeypatch):
    monkeypatch.setattr("requests.Session.request", lambda *_, **__: SimpleNamespace(status_code=401))
    assert_one_line(command("alerts"), "wants a token")
    monkeypatch.setenv("LOOPWATCH_TOKEN", "not-the-one")
    assert_one_line(command("alerts"), "refuses the token")


def test_check_names_what_it_left_out_and_fails_only_for_damage(command, tmp_path):
    saved(tmp_path, loop(2))
    saved(tmp_path, b"Hello", "no\x1btes.txt")
    status, output, error = command("check", ".")
    assert (status, output[:20]) == (0, "No alerts in 1 trace") and error.startswith(
        "Skipped no\\x1btes.txt: no traces"
    )
    saved(tmp_path, json.dumps(loop(2).otlp()).encode() + b'\n{"resourceSp')
    status, _, error = command("check", "trace.json")
    assert status == 1 and "Left out of trace.json: 1 of 2 records can't be read (line 2: not JSON" in error
    assert command("check", "trace.json", "--allow-blind-spots")[0] == 0
