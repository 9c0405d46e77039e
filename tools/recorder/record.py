"""Records agent frameworks against the scripted model, into tests/data/recorded/.

python tools/recorder/record.py [framework ...]
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from environments import RECORDER, Environment, install
from model import running_model, served_to
from recording import as_otlp_json
from sink import running_sink
from stacks import STACKS, Stack

RECORDED = RECORDER.parents[1] / "tests" / "data" / "recorded"
SUFFIXES = {"traces": ".json", "logs": ".logs.json"}
# Every stack is stopped after this many model turns in the step-limit scenarios. Others stay under ROOMY_LIMIT.
TIGHT_LIMIT, ROOMY_LIMIT = 5, 20
RUN_SECONDS = 180

NO_CALLS_HOME = {
    "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "NO_GCE_CHECK": "true",
}


def run_agent(environment: Environment, settings: dict[str, str]) -> dict[str, Any]:
    """Run the agent once and return its own report."""
    with tempfile.TemporaryDirectory() as home:
        report = Path(home, "report.json")
        # Nothing else is inherited, so no real key or exporter setting reaches the agent.
        env = {"PATH": os.environ["PATH"], "HOME": home, "RECORDER_REPORT": str(report)} | NO_CALLS_HOME | settings
        agent = subprocess.run(
            environment.agent_command, env=env, cwd=home, capture_output=True, text=True, timeout=RUN_SECONDS
        )
        if agent.returncode:
            raise SystemExit(f"{settings['OTEL_SERVICE_NAME']} failed:\n{agent.stderr}")
        return dict(json.loads(report.read_text()))


def record_scenario(stack: Stack, scenario: str, environment: Environment, folder: Path) -> dict[str, Any]:
    """Write one scenario's telemetry and return what really happened."""
    run = f"{stack.name}-{scenario}"
    script = stack.scenarios[scenario]
    step_limit = TIGHT_LIMIT if scenario.startswith("step_limit") else ROOMY_LIMIT
    with running_model() as model_url, running_sink() as sink:
        settings = {
            "OPENAI_API_KEY": "unused",
            "OPENAI_BASE_URL": f"{model_url}/{run}/{script}/v1",
            "OTEL_EXPORTER_OTLP_ENDPOINT": sink.url,
            "OTEL_SERVICE_NAME": run,
            "RECORDER_SCENARIO": scenario,
            "RECORDER_STEP_LIMIT": str(step_limit),
        }
        report = run_agent(environment, settings | stack.env)
        served = served_to(model_url, run)
    if not served["llm_calls"] or not sink.exports_by_signal["traces"]:
        raise SystemExit(f"{run} called no model or sent no spans: {report}")
    for signal, suffix in SUFFIXES.items():
        if exports := sink.exports_by_signal[signal]:
            (folder / f"{scenario}{suffix}").write_text(as_otlp_json(signal, exports, environment))
    print(f"{run}: {served['llm_calls']} model calls, {len(report['tool_calls'])} tool calls, {report['outcome']}")
    return {"script": script, "step_limit": step_limit} | report | served


def record_stack(stack: Stack) -> None:
    environment = install(stack)
    # The old recordings stay until every scenario has succeeded.
    staging = environment.folder / "recorded"
    staging.mkdir()
    scenarios = {scenario: record_scenario(stack, scenario, environment, staging) for scenario in stack.scenarios}
    setups = [scenario.pop("setup") for scenario in scenarios.values()]
    truth = {"versions": environment.versions, "setup": setups[0], "env": stack.env, "scenarios": scenarios}
    (staging / "truth.json").write_text(json.dumps(truth, indent=1) + "\n")
    RECORDED.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(RECORDED / stack.name, ignore_errors=True)
    shutil.move(staging, RECORDED / stack.name)


def main() -> None:
    stacks = {stack.name: stack for stack in STACKS}
    parser = argparse.ArgumentParser(description="Record agent frameworks against the scripted model.")
    parser.add_argument("frameworks", nargs="*", metavar="framework", help=f"default: {', '.join(stacks)}")
    names = parser.parse_args().frameworks or list(stacks)
    if unknown := [name for name in names if name not in stacks]:
        parser.error(f"unknown framework {', '.join(unknown)}; choose from {', '.join(stacks)}")
    for name in names:
        record_stack(stacks[name])


if __name__ == "__main__":
    main()
