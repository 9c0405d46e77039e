"""What other products save. tools/recorder's platforms.py and transcripts.py made the files, from real runs."""

import csv
import gzip
import io
import json
import re
import shutil
import sys
import tracemalloc
from datetime import datetime

import pyarrow
import pyarrow.parquet
import pytest

from loopwatch_collector.otlp import files, records
from loopwatch_collector.otlp.files import BadFile, read_file
from tests.support.recordings import DATA, load
from tests.support.story import report

EXPORTS = DATA / "exports"
SCENARIOS = ("loop", "error_loop", "cached_tokens", "resumed", "sub_agent")


def outcome(spans):
    found = report(spans)
    turns = [turn for trace in found.traces for turn in trace.turns]
    usages = [turn.model.usage for turn in turns]
    return {
        "calls": (len(turns), sum(len(trace.tool_runs) for trace in found.traces)),
        "tokens": tuple(sum(getattr(usage, kind) for usage in usages) for kind in ("input", "output", "cache_read")),
        "dollars": round(sum(turn.cost for turn in turns), 9),
        "alerts": [(alert.rule, alert.cause, alert.count) for alert in found.alerts],
        "blind_spots": [spot.kind for spot in found.blind_spots],
    }


def read(path):
    told = []
    return list(read_file(path, told.append)), told


def whole(path):
    spans, told = read(path)
    assert not [omission for omission in told if omission.is_damage]
    return spans


def saved(tmp_path, data):
    (tmp_path / "saved").write_bytes(data if isinstance(data, bytes) else data.encode())
    return tmp_path / "saved"


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_csv(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(header := list({key: None for row in rows for key in row}))
    for row in rows:
        writer.writerow(json.dumps(cell) if isinstance(cell, dict | list) else cell for cell in map(row.get, header))
    return text.getvalue()


def as_parquet(rows, **types):
    columns = {key: [row.get(key) for row in rows] for key in rows[0]}
    for key in ("start_time", "end_time"):
        columns[key] = [datetime.fromisoformat(time) if isinstance(time, str) else time for time in columns[key]]
    table = pyarrow.table({key: pyarrow.array(cells, types.get(key)) for key, cells in columns.items()})
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


def with_json_cells(row, but=""):
    return {
        key: json.dumps(cell) if isinstance(cell, dict | list) and key != but else cell for key, cell in row.items()
    }


def as_columns(rows):
    return json.dumps({key: dict(enumerate(row[key] for row in rows)) for key in rows[0]})


def transcript(name):
    return next((EXPORTS / name).glob("*.jsonl"))


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("agent", ["claude-code", "codex", "codex-0.125"])
def test_transcripts_give_what_the_model_served(agent, scenario):
    served = json.loads((EXPORTS / agent / "truth.json").read_text())[scenario]
    found = outcome(whole(EXPORTS / agent / scenario))
    assert found["calls"] == (served["llm_calls"], len(served["requested_tool_calls"]))
    assert found["tokens"] == (served["input_tokens"], served["output_tokens"], served["cached_tokens"])
    repeats = {"loop": [5], "error_loop": [4], "sub_agent": [4]}.get(scenario, [])
    assert [(rule, count) for rule, _, count in found["alerts"]] == [("tool_loop", count) for count in repeats]
    assert found["blind_spots"] == []


@pytest.mark.parametrize(
    ("export", "recording"),
    [
        ("claude-code/loop", "recorded/claude-code-logs/loop"),
        ("langfuse/loop.json", "recordings/langgraph-openinference/loop"),
        ("langfuse/error_loop.json", "recordings/langgraph-openinference/error_loop"),
        ("langfuse/cached_tokens.json", "recordings/autogen-openinference-anthropic/cached_tokens"),
        ("langsmith/loop.jsonl", "recordings/langgraph-openinference/loop"),
        ("langsmith/error_loop.jsonl", "recordings/langgraph-openinference/error_loop"),
        ("langsmith/cached_tokens.jsonl", "recordings/autogen-openinference-anthropic/cached_tokens"),
        *(
            (f"phoenix/{name}", "recordings/openai-agents-openinference/error_loop")
            for name in ("api.json", "api-otlp.json", "dataframe.csv", "dataframe.jsonl")
        ),
    ],
)
def test_an_export_gives_what_the_spans_of_that_script_give(export, recording):
    spans = whole(EXPORTS / export)
    assert outcome(spans) == outcome(load(recording))
    assert whole(EXPORTS / export) == spans


def snake_case(row):
    return {re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", key): value for key, value in row.items()}


def in_blob_storage(row):
    times = {key: row[key].replace("T", " ").removesuffix("+00:00") for key in ("startTime", "endTime")}
    return snake_case({key: value for key, value in row.items() if key != "model"} | times) | {
        "provided_model_name": row["model"]
    }


def from_the_command_line(run):
    kept = ("trace_id", "name", "run_type", "parent_run_id", "start_time", "end_time", "inputs", "outputs", "error")
    return {key: run[key] for key in kept} | {"run_id": run["id"], "custom_metadata": run["extra"]["metadata"]}


def with_children(run):
    return run | {"child_runs": [with_children(each) for each in RUNS if each["parent_run_id"] == run["id"]]}


OBSERVATIONS = json.loads((EXPORTS / "langfuse/error_loop.json").read_text())["data"]
TRACE = {"id": OBSERVATIONS[0]["traceId"], "timestamp": OBSERVATIONS[0]["startTime"], "bookmarked": False}
RUNS = lines_of(EXPORTS / "langsmith/error_loop.jsonl")
FRAME = lines_of(EXPORTS / "phoenix/dataframe.jsonl")
PHOENIX, PHOENIX_OTLP = (json.loads((EXPORTS / f"phoenix/{n}.json").read_text())["data"] for n in ("api", "api-otlp"))
OTHER_FORMS = {
    "Langfuse's download": json.dumps({"trace": TRACE, "observations": OBSERVATIONS}, indent=2),
    "Langfuse's API for a trace": json.dumps(TRACE | {"observations": OBSERVATIONS}),
    "Langfuse's table as JSON": json.dumps(OBSERVATIONS),
    "Langfuse's table as JSON Lines": as_lines(OBSERVATIONS),
    "Langfuse's table as CSV": as_csv([row | {"startTime": json.dumps(row["startTime"])} for row in OBSERVATIONS]),
    "Langfuse's table from a spreadsheet": as_csv(OBSERVATIONS, ";").encode("utf-8-sig"),
    "Langfuse's blob storage": gzip.compress(as_lines(map(in_blob_storage, OBSERVATIONS)).encode()),
    "LangSmith's API": json.dumps({"runs": RUNS, "cursors": {}}),
    "LangSmith's command line": as_lines(map(from_the_command_line, RUNS)),
    "LangSmith's run with its children": json.dumps(with_children(RUNS[0])),
    "LangSmith's runs, from PowerShell": json.dumps(RUNS, indent=2).encode("utf-16"),
    "Phoenix's download as JSON Lines": as_lines(PHOENIX),
    "Phoenix's download as OTLP": json.dumps({"resource_spans": [{"scope_spans": [{"spans": PHOENIX_OTLP}]}]}),
    "Phoenix's dataframe by columns": as_columns(FRAME),
    "Langfuse's table by columns": as_columns(OBSERVATIONS),
    "LangSmith's runs, split by pandas": json.dumps(
        {"columns": list(RUNS[0]), "data": [list(map(run.get, RUNS[0])) for run in RUNS]}
    ),
    "Phoenix's dataframe as Parquet": as_parquet(FRAME),
    "LangSmith's bulk export": as_parquet(list(map(with_json_cells, RUNS))),
    "Langfuse's blob storage as Parquet": as_parquet(
        [with_json_cells(in_blob_storage(row), but="usage_details") for row in OBSERVATIONS],
        usage_details=pyarrow.map_(pyarrow.string(), pyarrow.uint64()),
        output=pyarrow.binary(),
    ),
}


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_every_form_of_an_export_gives_the_same(tmp_path, monkeypatch, form):
    monkeypatch.setattr(records, "CHUNK", 1000)  # so that records lie across chunks
    assert outcome(whole(saved(tmp_path, OTHER_FORMS[form]))) == {
        "calls": (5, 4),
        "tokens": (5000, 250, 0),
        "dollars": 0.0009,
        "alerts": [("tool_loop", "repeated_error", 4)],
        "blind_spots": [],
    }


@pytest.mark.parametrize(
    ("details", "expected"),
    [
        ({"input": 200, "input_cached_tokens": 800, "output": 20, "output_reasoning_tokens": 30}, (800, 0, 0, 30)),
        ({"input": 1000, "input_cache_read": 800, "output": 50, "total": 1050}, (800, 0, 0, 0)),
        (
            {"input": 300, "input_cache_creation_1h": 600, "input_cache_creation_5m": 100, "output": 50},
            (0, 700, 600, 0),
        ),
        ({"input": 1000, "input_priority": 1000, "output": 50}, (0, 0, 0, 0)),
    ],
)
def test_langfuses_parts_of_usage_add_up(tmp_path, details, expected):
    generation = next(row for row in OBSERVATIONS if row["type"] == "GENERATION") | {"usageDetails": details}
    usage = report(whole(saved(tmp_path, json.dumps(generation)))).traces[0].turns[0].model.usage
    assert (usage.input, usage.output) == (1000, 50)
    assert (usage.cache_read, usage.cache_write, usage.cache_write_1h, usage.reasoning) == expected


@pytest.mark.parametrize(
    ("rows", "fix"),
    [
        ([run | {"inputs": {}, "outputs": {}} for run in lines_of(EXPORTS / "langsmith/loop.jsonl")], "LANGSMITH_HIDE"),
        ([row | {"input": "", "output": "", "metadata": None, "level": None} for row in OBSERVATIONS], "field groups"),
    ],
    ids=["hidden in LangSmith", "left out of Langfuse's export"],
)
def test_an_export_without_content_is_a_blind_spot_and_no_loop(tmp_path, rows, fix):
    found = report(whole(saved(tmp_path, as_lines(rows))))
    assert found.alerts == [] and fix in found.unchecked()


def test_a_span_that_langfuse_got_over_opentelemetry_keeps_its_tool_and_its_service(tmp_path):
    sent = {"attributes": {"gen_ai.tool.name": "get"}, "resourceAttributes": {"service.name": "shop"}}
    row = OBSERVATIONS[0] | {"type": "SPAN", "name": "tool.get", "metadata": json.dumps(sent)}
    download = {"trace": TRACE | {"sessionId": "chat-1", "userId": "ada"}, "observations": [row]}
    [trace] = report(whole(saved(tmp_path, json.dumps(download)))).traces
    assert (trace.service, trace.conversation, trace.user) == ("shop", "chat-1", "ada")
    assert [execution.tool.name for execution in trace.executions] == ["get"]


def test_a_reply_counts_once_with_its_last_usage_though_tools_answer_between_its_lines(tmp_path):
    path = transcript("claude-code/cached_tokens")
    prompt, *rest, answer = (line for line in lines_of(path) if line["type"] in ("user", "assistant"))
    blocks, results = ([line for line in rest if line["type"] == kind] for kind in ("assistant", "user"))
    blocks[0]["message"]["usage"]["output_tokens"] = 1
    mixed = [prompt, *(line for pair in zip(blocks, results, strict=True) for line in pair), answer]
    assert outcome(whole(saved(tmp_path, as_lines(mixed)))) == outcome(whole(path))


@pytest.mark.parametrize("agent", ["claude-code", "codex"])
def test_a_sub_agent_works_in_the_trace_of_its_prompt(agent):
    [trace] = report(whole(EXPORTS / agent / "sub_agent")).traces
    assert len({turn.agent for turn in trace.turns}) == 2 and trace.root.agent == agent.replace("-", "_")


def test_transcripts_can_be_concatenated(tmp_path):
    folder = EXPORTS / "codex-0.125/sub_agent"
    together = "".join(path.read_text() for path in sorted(folder.iterdir()))
    assert whole(saved(tmp_path, together)) == whole(folder)


def test_bad_lines_are_counted_and_named_and_the_rest_is_read(tmp_path):
    good = as_lines(RUNS).encode().splitlines(keepends=True)
    untimed = json.dumps(RUNS[0] | {"start_time": "yesterday"}).encode()
    bad = [good[0][:50], b'{"name": "caf\xe9"}', b'{"other": 1}', untimed, b'{"id":', b"[INFO] done"]
    path = saved(tmp_path, b"".join([good[0], *(line + b"\n" for line in bad), *good[1:], good[0][:50]]))
    spans, [omission] = read(path)
    assert spans == whole(EXPORTS / "langsmith/error_loop.jsonl") and omission.is_damage
    assert omission.text == (
        f"Left out of {path}: 7 of {len(RUNS) + 7} records can't be read (line 2: not JSON, or cut short; "
        "line 3: not UTF-8 text; line 4: not of the file's format; "
        "line 5: a time is missing, or is not written like 2026-01-31T12:00:00Z; "
        "line 6: not JSON, or cut short; and 2 more)"
    )


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(OBSERVATIONS, indent=2)[:-40],
        json.dumps(OBSERVATIONS[:-1])[:-1],
        as_csv(OBSERVATIONS)[:-90],
        as_lines(OBSERVATIONS).encode("utf-16")[:-41],
    ],
    ids=range(4),
)
def test_a_download_that_was_cut_short_gives_what_it_has_and_says_so(tmp_path, text):
    spans, [omission] = read(saved(tmp_path, text))
    assert len(spans) == len(OBSERVATIONS) - 1 and f"1 of {len(OBSERVATIONS)} records" in omission.text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('{"name": "left-pad"}', "not a form of traces that Loopwatch knows. It reads OTLP, exports of Langfuse"),
        (json.dumps({"data": [TRACE]}), "line 1: a Langfuse trace without its observations"),
        (json.dumps(PHOENIX[0] | {"context": {}}), "line 1: it lacks trace_id"),
        (json.dumps(PHOENIX[0] | {"events": [1]}), "line 1: a field has a value of the wrong kind"),
        (b"PAR1\x15\x04", "not valid Parquet, or cut short"),
        (b"PK\x03\x04\x14\0", "a zip archive; unpack it first"),
        (gzip.compress(b"\0" * 257 + b"ustar\0"), "a tar archive; unpack it first"),
        (b"\x89PNG\r\n\x1a\n\0\0", "neither OTLP protobuf nor text"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_read_gets_a_plain_message(tmp_path, data, message):
    with pytest.raises(BadFile, match=re.escape(message)):
        read(saved(tmp_path, data))


def test_a_folder_is_read_to_its_depths_and_unrelated_files_are_named(tmp_path):
    shutil.copytree(EXPORTS / "claude-code/loop", tmp_path / "a/b")
    (tmp_path / "a/notes.md").write_text("# Notes\n" * 1000)
    (tmp_path / "a/traces.jsonl").write_text(as_lines([TRACE]))
    (tmp_path / "a/up").symlink_to(tmp_path)
    (tmp_path / "broken.json.gz").write_bytes(gzip.compress(as_lines(RUNS).encode())[:100])
    spans, told = read(tmp_path)
    assert spans == whole(EXPORTS / "claude-code/loop")
    assert [(each.text.split(": ")[0], each.is_damage) for each in told] == [
        (f"Skipped {tmp_path}/broken.json.gz", True),
        (f"Skipped {tmp_path}/a/notes.md", False),
        (f"Skipped {tmp_path}/a/traces.jsonl", False),
    ]


def test_a_linked_folder_is_read_once(tmp_path):
    for name in ("one", "two"):
        (tmp_path / name).symlink_to(EXPORTS / "codex/loop")
    assert whole(tmp_path) == whole(EXPORTS / "codex/loop")


def test_many_unrelated_files_are_counted(tmp_path):
    for name in (*(f"{number}.txt" for number in range(50)), "traces.pickle"):
        (tmp_path / name).write_text("Some output")
    *named, other, rest = (each.text for each in read(tmp_path)[1])
    assert len(named) == 5 and "traces.pickle" in other
    assert rest == f"Skipped 45 more like *.txt in {tmp_path}: no traces found"


def test_a_cell_that_pandas_left_empty_is_no_value(tmp_path):
    rows = [{key: float("nan") if cell is None else cell for key, cell in row.items()} for row in FRAME]
    assert whole(saved(tmp_path, json.dumps(rows))) == whole(EXPORTS / "phoenix/dataframe.jsonl")


@pytest.mark.parametrize("pack", [gzip.compress, lambda data: pyarrow.compress(data, "zstd", asbytes=True)])
def test_a_packed_transcript_is_read_also_up_to_where_it_was_cut(tmp_path, pack):
    path = transcript("codex/loop")
    packed = pack(path.read_bytes()[:999]) + pack(path.read_bytes()[999:])  # as when it is appended to
    assert whole(saved(tmp_path, packed)) == whole(path)
    spans, [omission] = read(saved(tmp_path, packed + pack(b"{}")[:8]))
    assert spans == whole(path) and omission.is_damage and omission.text.startswith("Left out the end of ")


def test_an_object_in_parquet_gains_no_keys_from_other_rows(tmp_path):
    rows = [with_json_cells(RUNS[0]) | {"inputs": inputs} for inputs in ({"city": "Oslo"}, {"order": 7})]
    assert whole(saved(tmp_path, as_parquet(rows))) == whole(saved(tmp_path, as_lines(rows)))


def test_parquet_without_its_library_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    saved(tmp_path, OTHER_FORMS["LangSmith's bulk export"])
    [omission] = read(tmp_path)[1]
    assert omission.is_damage and omission.text.endswith("to read Parquet, run: pip install pyarrow")


@pytest.mark.parametrize("write", [as_lines, json.dumps, as_csv])
def test_a_large_file_is_read_in_bounded_memory(tmp_path, monkeypatch, write):
    monkeypatch.setattr(records, "CHUNK", 2**15)
    monkeypatch.setattr(files, "START_BYTES", 2**15)
    path = saved(tmp_path, write([OBSERVATIONS[1] | {"input": "x" * 20_000, "metadata": None}] * 200))
    tracemalloc.start()
    count = sum(1 for _ in read_file(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200 and peak < path.stat().st_size / 4
