"""Runs Claude Code and Codex against the scripted model, and saves the transcripts that they leave on disk.

python tools/recorder/transcripts.py claude-code PATH_TO_CLAUDE
python tools/recorder/transcripts.py codex PATH_TO_CODEX
python tools/recorder/transcripts.py codex-0.125 PATH_TO_THAT_VERSION
"""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from model import SCRIPTED_MODEL, served_to
from record import RUN_TIMEOUT, TELEMETRY_OFF, TEST_DATA

sys.path.insert(0, str(SCRIPTED_MODEL.parent))
import scripted_model
from scripted_model import call

TASK, SUBTASK = "Where is my order?", "Look for the parcel."
INSTRUCTIONS = "You help customers with their orders."
SCRIPT = '#!/bin/sh\necho "no orders for $1"\ntest "$1" != broken\n'
# The makers' own prompts stay out of the project: these fields, and any long text.
MAKERS_PROMPTS = ("shape", "attachment", "rendered", "state")
MAX_TEXT_LENGTH = 250


class Handler(scripted_model.Handler):
    """Gives a sub-agent a script of its own, and streams the Responses API, which is all that Codex speaks."""

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        said = [each for each in request.get("messages") or request["input"] if each.get("role") != "assistant"]
        if any(SUBTASK in json.dumps(each.get("content")) for each in said):
            self.path = "/child/child/" + self.path.split("/", 3)[3]
        if not self.path.endswith("/responses"):
            self.rfile = BytesIO(body := json.dumps(request).encode())
            self.headers.replace_header("Content-Length", str(len(body)))
            return super().do_POST()
        run, scenario = self.path.split("/")[1:3]
        turn = scripted_model.next_turn(run, scenario, request, "call_")
        turn |= {"model": request["model"], "usage_served": True}
        response = scripted_model.response(turn)
        for item in response["output"]:
            for tool in request["tools"]:
                if any(inner["name"] == item.get("name") for inner in tool.get("tools", ())):
                    item["namespace"] = tool["name"]
        events = [{"type": "response.output_item.done", "item": item} for item in response["output"]]
        events.append({"type": "response.completed", "response": response})
        return self.reply("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode(), "text/event-stream")


class ClaudeCode:
    folder = ".claude/projects"
    delegate = [[call("Agent", json.dumps({"description": "Look", "prompt": SUBTASK, "run_in_background": False}))]]
    resume, fork = ["--continue"], ["--continue", "--fork-session"]

    def shell(self, who: str) -> dict:
        return call("Bash", json.dumps({"command": f"./lookup_orders {who}"}))

    def command(self, url: str, how: list[str], task: str, home: Path) -> tuple[list[str], dict[str, str]]:
        options = ["--model", "claude-haiku-4-5", "--system-prompt", INSTRUCTIONS, "--tools", "Bash,Agent"]
        options += ["--permission-mode", "default", "--allowedTools", "Bash(./lookup_orders:*)"]
        return ["--print", task, *how, *options], {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none"}


class Codex:
    folder = ".codex/sessions"
    delegate = [
        [call("spawn_agent", json.dumps({"message": SUBTASK, "fork_context": True}))],
        [call("exec_command", json.dumps({"cmd": "sleep 8", "login": False}))],
    ]
    resume, fork = ["resume", "--last"], ["fork"]

    def shell(self, who: str) -> dict:
        return call("exec_command", json.dumps({"cmd": f"./lookup_orders {who}", "login": False}))

    def command(self, url: str, how: list[str], task: str, home: Path) -> tuple[list[str], dict[str, str]]:
        settings = {
            "model": '"gpt-4o-mini"',
            "model_provider": '"scripted"',
            "model_providers.scripted": f'{{name="scripted", base_url="{url}/v1", wire_api="responses"}}',
            "analytics.enabled": "false",
            "feedback.enabled": "false",
            "otel.metrics_exporter": '"none"',
            "check_for_update_on_startup": "false",
            "features.plugins": "false",
            "features.apps": "false",
        }
        if how == self.fork:
            how = [*how, min((home / self.folder).rglob("*.jsonl")).stem[-36:]]
        options = [word for key, value in settings.items() for word in ("-c", f"{key}={value}")]
        return ["exec", "--skip-git-repo-check", *options, *how, task], {}


def scenarios(agent: ClaudeCode | Codex) -> dict[str, tuple[list, list[list[str]]]]:
    """Each one's script, and how the agent is started each time."""
    ada, bob, cy, broken = map(agent.shell, ("ada", "bob", "cy", "broken"))
    return {
        "loop": ([[ada]] * 5, [[]]),
        "error_loop": ([[broken]] * 4, [[]]),
        "cached_tokens": ([[ada, bob, cy]], [[]]),
        "resumed": ([[ada], [], [ada], [], [ada]], [[], agent.resume, agent.fork]),
        "sub_agent": ([[bob], *agent.delegate], [[]]),
    }


def shortened(value: object) -> object:
    if isinstance(value, dict):
        return {key: "(left out)" if key in MAKERS_PROMPTS else shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [shortened(item) for item in value]
    is_long = isinstance(value, str) and len(value) > MAX_TEXT_LENGTH
    return f"{value.split()[0]} (left out)" if is_long else value


def record(name: str, program: str) -> None:
    agent = Codex() if name.startswith("codex") else ClaudeCode()
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url, into, truth = f"http://127.0.0.1:{server.server_port}", TEST_DATA / "exports" / name, {}
    shutil.rmtree(into, ignore_errors=True)
    for scenario, (script, starts) in scenarios(agent).items():
        scripted_model.SCENARIOS |= {scenario: script, "child": [[agent.shell("ada")]] * 4}
        with TemporaryDirectory() as folder:
            home = Path(folder)
            (home / "lookup_orders").write_text(SCRIPT)
            (home / "lookup_orders").chmod(0o700)
            for how, task in zip(starts, (TASK, "Is it there now?", "Please look once more."), strict=False):
                arguments, variables = agent.command(f"{url}/{scenario}/{scenario}", how, task, home)
                env = {"PATH": os.defpath, "HOME": folder} | TELEMETRY_OFF | variables
                subprocess.run([program, *arguments], env=env, cwd=home, stdin=subprocess.DEVNULL, timeout=RUN_TIMEOUT)
            for path in (home / agent.folder).rglob("*.json*"):
                lines = path.read_text().replace(folder, "/home/ada").splitlines()
                lines = [line for line in lines if json.loads(line).get("type") != "api-request-blob"]
                saved = into / scenario / path.name
                saved.parent.mkdir(parents=True, exist_ok=True)
                saved.write_text("".join(json.dumps(shortened(json.loads(line))) + "\n" for line in lines))
        scripted_model.ledgers[scenario] += scripted_model.ledgers.pop("child", [])
        truth[scenario] = served_to(url, scenario)
    (into / "truth.json").write_text(json.dumps(truth) + "\n")


if __name__ == "__main__":
    record(*sys.argv[1:])
