"""Runs Codex or Gemini CLI against a scripted model, and saves the OpenTelemetry that it sends.

python tools/recorder/log_events.py codex PATH_TO_CODEX
python tools/recorder/log_events.py gemini-cli PATH_TO_NODE PATH_TO_GEMINI_JS
"""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from record import RUN_TIMEOUT, TELEMETRY_OFF, TEST_DATA
from recording import MACHINE_ATTRIBUTES
from sink import ExportHandler, running_sink

OVERLOADED, ANSWER = "503", ""
# Each scenario has the steps of each prompt. Any other step reads the file of that name.
SCENARIOS = {
    "loop": [["orders.txt", OVERLOADED, *["missing.txt"] * 4, ANSWER]],
    "asked_again": [["orders.txt", ANSWER]] * 4,
}
# Every answer has 1,000 input tokens, of which 800 are cached, and 50 output tokens, of which 20 are reasoning.
MAKERS_PROMPTS = ("gen_ai.system_instructions", "gen_ai.tool.de", "gen_ai.agent.description", "request_text")
Setup = tuple[list[str], dict[str, str]]  # a command's arguments and variables


class Codex:
    def set_up(self, url: str, home: Path, is_resumed: bool) -> Setup:
        (home / ".codex").mkdir(exist_ok=True)
        (home / ".codex/config.toml").write_text(f"""
            model = "gpt-5"
            model_provider = "scripted"
            model_providers.scripted = {{ name = "scripted", base_url = "{url}/model", wire_api = "responses" }}
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            features = {{ plugins = false, apps = false }}
            otel.metrics_exporter = "none"
            otel.exporter.otlp-http = {{ endpoint = "{url}/v1/logs", protocol = "json" }}
            otel.trace_exporter.otlp-http = {{ endpoint = "{url}/v1/traces", protocol = "json" }}""")
        return ["exec", "--skip-git-repo-check", *(["resume", "--last"] if is_resumed else []), "Any orders?"], {}

    def events(self, step: str) -> list[dict[str, Any]]:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
        if step:
            arguments, call_id = json.dumps({"cmd": f"cat {step}", "login": False}), f"call_{secrets.token_hex(12)}"
            item = {"type": "function_call", "name": "exec_command", "call_id": call_id, "arguments": arguments}
        usage = {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 800}, "total_tokens": 1050}
        usage |= {"output_tokens": 50, "output_tokens_details": {"reasoning_tokens": 20}}
        return [
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": f"resp_{secrets.token_hex(12)}", "usage": usage}},
        ]


class GeminiCli:
    def set_up(self, url: str, home: Path, is_resumed: bool) -> Setup:
        settings = {
            "privacy": {"usageStatisticsEnabled": False},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "tools": {"useRipgrep": False},  # which it would download
            "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": False}},
            "telemetry": {"enabled": True, "target": "local", "otlpEndpoint": url, "otlpProtocol": "http"},
        }
        (home / ".gemini").mkdir(exist_ok=True)
        (home / ".gemini/settings.json").write_text(json.dumps(settings))
        variables = {"GEMINI_API_KEY": "none", "GOOGLE_GEMINI_BASE_URL": f"{url}/model"}
        return ["--model", "gemini-2.5-pro", "--prompt", "Any orders?"], variables

    def events(self, step: str) -> list[dict[str, Any]]:
        part = {"functionCall": {"name": "read_file", "args": {"file_path": step}}} if step else {"text": "Done."}
        usage = {"promptTokenCount": 1000, "cachedContentTokenCount": 800, "totalTokenCount": 1050}
        usage |= {"candidatesTokenCount": 30, "thoughtsTokenCount": 20}
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        return [{"candidates": [candidate], "responseId": secrets.token_urlsafe(16), "usageMetadata": usage}]


def handler_for(agent: Codex | GeminiCli, steps: list[str]) -> type[ExportHandler]:
    class Handler(ExportHandler):
        def do_POST(self) -> None:
            if not self.path.endswith(("/responses", ":streamGenerateContent?alt=sse")):
                super().do_POST()
                return
            self.read_body()
            step = steps.pop(0)
            self.send_response(503 if step == OVERLOADED else 200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in [] if step == OVERLOADED else agent.events(step):
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    return Handler


def trimmed(fields: dict[str, Any]) -> dict[str, Any]:
    """Without the machine's names, the maker's prompts, and Codex's thousand spans that are about no call."""
    if "attributes" in fields:
        left_out = (*MACHINE_ATTRIBUTES, *MAKERS_PROMPTS)
        fields["attributes"] = [each for each in fields["attributes"] if not each["key"].startswith(left_out)]
    if "spans" in fields:
        keys = [{each["key"] for each in span["attributes"]} for span in fields["spans"]]
        signs = {"gen_ai.operation.name", "gen_ai.usage.input_tokens", "tool_name"}
        fields["spans"] = [
            span | {"events": []} for span, own in zip(fields["spans"], keys, strict=True) if own & signs
        ]
    return fields


def record(name: str, *program: str) -> None:
    agent = Codex() if name == "codex" else GeminiCli()
    for scenario, prompts in SCENARIOS.items() if name == "codex" else [("loop", SCENARIOS["loop"])]:
        with running_sink() as sink, TemporaryDirectory() as folder:
            home = Path(folder)
            (home / "orders.txt").write_text("No orders.\n")
            for index, steps in enumerate(prompts):
                sink.RequestHandlerClass = handler_for(agent, list(steps))
                arguments, variables = agent.set_up(sink.url, home, is_resumed=index > 0)
                env = {"PATH": os.defpath, "HOME": folder} | TELEMETRY_OFF | variables
                subprocess.run([*program, *arguments], env=env, cwd=home, stdin=subprocess.DEVNULL, timeout=RUN_TIMEOUT)
        exports = [*sink.exports_by_signal["logs"], *(sink.exports_by_signal["traces"] if scenario == "loop" else ())]
        documents = (json.loads(export.body, object_hook=trimmed) for export in exports)
        text = "".join(json.dumps(document, separators=(",", ":")) + "\n" for document in documents)
        (saved := TEST_DATA / "log_events" / f"{name}-{scenario}.json").parent.mkdir(exist_ok=True)
        saved.write_text(text.replace(folder, "/home/agent"))


if __name__ == "__main__":
    record(*sys.argv[1:])
