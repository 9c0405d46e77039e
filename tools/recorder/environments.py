"""Installs a stack's latest packages into a fresh folder under `.venvs/`. Stacks with the same packages share it."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

RECORDER = Path(__file__).resolve().parent
ALWAYS_REPORTED_PACKAGES = ("openai", "openinference-instrumentation", "opentelemetry-sdk")
PRINT_VERSIONS = """
import importlib.metadata, json
print(json.dumps({d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}))
"""


@dataclass(frozen=True)
class Environment:
    folder: Path
    versions: dict[str, str]

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    def command_for(self, program: str) -> list[str]:
        if program.endswith(".ts"):
            return [str(self.folder / "node_modules" / ".bin" / "tsx"), str(self.folder / Path(program).name)]
        return [str(self.python), str(RECORDER / program)]


@cache
def install(packages: tuple[str, ...], for_node: bool) -> Environment:
    folder = RECORDER / ".venvs" / hashlib.sha256(" ".join(packages).encode()).hexdigest()[:12]
    shutil.rmtree(folder, ignore_errors=True)
    return install_node(packages, folder) if for_node else install_python(packages, folder)


def install_python(packages: tuple[str, ...], folder: Path) -> Environment:
    python = str(folder / "bin" / "python")
    if shutil.which("uv"):
        output_of("uv", "venv", "--quiet", "--python", sys.executable, str(folder))
        output_of("uv", "pip", "install", "--quiet", "--python", python, *packages)
    else:
        output_of(sys.executable, "-m", "venv", str(folder))
        output_of(python, "-m", "pip", "install", "--quiet", *packages)
    installed = json.loads(output_of(python, "-c", PRINT_VERSIONS))
    wanted = {re.split(r"[\[<=>]", package)[0] for package in (*packages, *ALWAYS_REPORTED_PACKAGES)}
    versions = {name: version for name, version in sorted(installed.items()) if name in wanted}
    return Environment(folder, versions)


def install_node(packages: tuple[str, ...], folder: Path) -> Environment:
    # Node finds packages from the importing file, so the sources go beside node_modules.
    shutil.copytree(RECORDER / "node_agents", folder)
    (folder / "package.json").write_text('{"type": "module"}')
    npm = ("npm", "--prefix", str(folder), "--loglevel=error")
    output_of(*npm, "install", "--no-audit", "--no-fund", "--no-package-lock", "tsx", *packages)
    installed = json.loads(output_of(*npm, "list", "--json"))["dependencies"]
    versions = {name: package["version"] for name, package in installed.items()}
    versions["node"] = output_of("node", "--version").strip().removeprefix("v")
    return Environment(folder, versions)


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
