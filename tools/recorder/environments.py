"""Installs a stack's latest packages into a fresh folder under `.venvs/`."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from stacks import Stack

RECORDER = Path(__file__).resolve().parent
NAMES_WORTH_A_VERSION = ("openai", "openinference-instrumentation", "opentelemetry-sdk")
PRINT_VERSIONS = """
import importlib.metadata, json
print(json.dumps({d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}))
"""


@dataclass(frozen=True)
class Environment:
    folder: Path
    agent_command: list[str]
    versions: dict[str, str]

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"


def install(stack: Stack) -> Environment:
    folder = RECORDER / ".venvs" / stack.name
    shutil.rmtree(folder, ignore_errors=True)
    return install_node(stack, folder) if stack.program.endswith(".ts") else install_python(stack, folder)


def install_python(stack: Stack, folder: Path) -> Environment:
    python = str(folder / "bin" / "python")
    if shutil.which("uv"):
        output_of("uv", "venv", "--quiet", "--python", sys.executable, str(folder))
        output_of("uv", "pip", "install", "--quiet", "--python", python, *stack.packages)
    else:
        output_of(sys.executable, "-m", "venv", str(folder))
        output_of(python, "-m", "pip", "install", "--quiet", *stack.packages)
    installed = json.loads(output_of(python, "-c", PRINT_VERSIONS))
    wanted = {package.partition("[")[0] for package in (*stack.packages, *NAMES_WORTH_A_VERSION)}
    versions = {name: version for name, version in sorted(installed.items()) if name in wanted}
    return Environment(folder, [python, str(RECORDER / stack.program)], versions)


def install_node(stack: Stack, folder: Path) -> Environment:
    # Node finds packages from the importing file, so the sources go beside node_modules.
    program = RECORDER / stack.program
    shutil.copytree(program.parent, folder)
    (folder / "package.json").write_text('{"type": "module"}')
    npm = ("npm", "--prefix", str(folder), "--loglevel=error")
    output_of(*npm, "install", "--no-audit", "--no-fund", "--no-package-lock", "tsx", *stack.packages)
    installed = json.loads(output_of(*npm, "list", "--json"))["dependencies"]
    versions = {name: package["version"] for name, package in installed.items()}
    versions["node"] = output_of("node", "--version").strip().removeprefix("v")
    return Environment(folder, [str(folder / "node_modules" / ".bin" / "tsx"), str(folder / program.name)], versions)


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
