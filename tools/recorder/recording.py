"""Joins a run's exports into one OTLP/JSON document that says nothing about the machine."""

import json
import subprocess
import sys
from typing import Any

from environments import RECORDER, Environment
from sink import Export

RESOURCE_LISTS = {"traces": "resourceSpans", "logs": "resourceLogs"}
MACHINE_ATTRIBUTES = ("host.", "process.", "os.")


def as_otlp_json(signal: str, exports: list[Export], environment: Environment, home: str) -> str:
    key = RESOURCE_LISTS[signal]
    groups = [group for export in exports for group in decode(signal, export, environment)[key]]
    for group in groups:
        resource = group["resource"]
        resource["attributes"] = [
            attribute for attribute in resource["attributes"] if not attribute["key"].startswith(MACHINE_ATTRIBUTES)
        ]
    return without_machine_paths(json.dumps({key: groups}, separators=(",", ":")), environment, home) + "\n"


def decode(signal: str, export: Export, environment: Environment) -> Any:
    if export.is_json:
        return json.loads(export.body)
    command = [str(environment.python), str(RECORDER / "protobuf_to_json.py"), signal]
    return json.loads(subprocess.check_output(command, input=export.body))


def without_machine_paths(text: str, environment: Environment, home: str) -> str:
    """Rewrite the paths in tracebacks and prompts."""
    stand_ins = {
        environment.folder: "/app",
        RECORDER: "/app",
        f"{sys.base_prefix}/lib": "/python/lib",
        home: "/home/agent",
    }
    for path, stand_in in stand_ins.items():
        text = text.replace(str(path), stand_in)
    return text
