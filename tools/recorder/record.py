"""Records agent frameworks against the scripted model, into tests/data/.

python tools/recorder/record.py [--into FOLDER] [framework ...]
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from environments import RECORDER, install
from instrumentor_stacks import INSTRUMENTOR_STACKS
from model import running_model, served_to
from recording import as_otlp_json
from sink import running_sink
from stacks import STACKS, Stack

TEST_DATA = RECORDER.parents[1] / "tests" / "data"
SUFFIXES = {"traces": ".json", "logs": ".logs.json"}
# Model turns. The step-limit scenarios reach the low limit, and all others stay under the default.
LOW_STEP_LIMIT, DEFAULT_STEP_LIMIT = 5, 50
RUN_TIMEOUT = 180

TELEMETRY_OFF = {
    "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true",
    "AGNO_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "ANONYMIZED_TELEMETRY": "false",
    "CLAUDE_AGENT_SDK_SKIP_VERSION_CHECK": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MASTRA_AUTO_REFRESH_PRICING": "false",
    "MASTRA_AUTO_REFRESH_PROVIDERS": "false",
    "MASTRA_OFFLINE": "true",
    "MASTRA_TELEMETRY_DISABLED": "1",
    "NO_GCE_CHECK": "true",
    "TRACELOOP_TELEMETRY": "false",
}


def run_agent(command: list[str], home: str, settings: dict[str, str]) -> dict[str, Any]:
    """Run the agent once and return its own report."""
    report = Path(home, "report.json")
    # Nothing is inherited, so no real key, exporter setting or program of the user's reaches the agent.
    path = [str(Path(shutil.which("node") or "").parent)] if command[-1].endswith(".ts") else []
    env = {"PATH": os.pathsep.join([*path, os.defpath]), "HOME": home, "RECORDER_REPORT": str(report)}
    agent = subprocess.run(
        command,
        env=env | TELEMETRY_OFF | settings,
        cwd=home,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=RUN_TIMEOUT,
    )
    if agent.returncode:
        raise SystemExit(f"{settings['OTEL_SERVICE_NAME']} failed:\n{agent.stderr}")
    return dict(json.loads(report.read_text()))


def record_scenario(stack: Stack, scenario: str, folder: Path) -> dict[str, Any]:
    """Write one scenario's telemetry and return what really happened."""
    environment = install(stack.packages + stack.pins.get(scenario, ()), stack.is_node)
    run = f"{stack.name}-{scenario}"
    script = stack.scenarios[scenario]
    step_limit = LOW_STEP_LIMIT if scenario.startswith("step_limit") else DEFAULT_STEP_LIMIT
    with running_model() as model_url, running_sink() as sink, tempfile.TemporaryDirectory() as home:
        settings = {
            "ANTHROPIC_API_KEY": "unused",
            "ANTHROPIC_BASE_URL": f"{model_url}/{run}/{script}",
            "OPENAI_API_KEY": "unused",
            "OPENAI_BASE_URL": f"{model_url}/{run}/{script}/v1",
            "OTEL_EXPORTER_OTLP_ENDPOINT": sink.url,
            "OTEL_SERVICE_NAME": run,
            "RECORDER_SCENARIO": scenario,
            "RECORDER_STACK": stack.name,
            "RECORDER_STEP_LIMIT": str(step_limit),
        }
        report = run_agent(environment.command_for(stack.program), home, settings | stack.env)
        served = served_to(model_url, run)
    if not served["llm_calls"] or not any(sink.exports_by_signal[signal] for signal in SUFFIXES):
        raise SystemExit(f"{run} called no model or sent nothing: {report}")
    for signal, suffix in SUFFIXES.items():
        if exports := sink.exports_by_signal[signal]:
            (folder / f"{scenario}{suffix}").write_text(as_otlp_json(signal, exports, environment, home))
    print(f"{run}: {served['llm_calls']} model calls, {len(report['tool_calls'])} tool calls, {report['outcome']}")
    return {"script": script, "step_limit": step_limit} | report | served


def record_stack(stack: Stack, data: Path) -> None:
    versions = install(stack.packages, stack.is_node).versions
    # The old recordings stay until every scenario has succeeded.
    with tempfile.TemporaryDirectory() as temporary:
        staging = Path(temporary, stack.name)
        staging.mkdir()
        scenarios = {scenario: record_scenario(stack, scenario, staging) for scenario in stack.scenarios}
        setups = [scenario.pop("setup") for scenario in scenarios.values()]
        truth = {"versions": versions, "setup": setups[0], "env": stack.env, "scenarios": scenarios}
        (staging / "truth.json").write_text(json.dumps(truth, indent=1) + "\n")
        destination = data / stack.collection / stack.name
        shutil.rmtree(destination, ignore_errors=True)
        shutil.copytree(staging, destination)


def main() -> None:
    stacks = (*STACKS, *INSTRUMENTOR_STACKS)
    known = list(dict.fromkeys(stack.name for stack in stacks))
    parser = argparse.ArgumentParser(description="Record agent frameworks against the scripted model.")
    parser.add_argument("frameworks", nargs="*", metavar="framework", help=f"default: {', '.join(known)}")
    parser.add_argument("--into", type=Path, default=TEST_DATA, metavar="FOLDER", help="default: tests/data")
    arguments = parser.parse_args()
    names = arguments.frameworks or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown framework {', '.join(unknown)}; choose from {', '.join(known)}")
    for stack in stacks:
        if stack.name in names:
            record_stack(stack, arguments.into)


if __name__ == "__main__":
    main()
