"""Claude Code's command line, as the Agent SDK ships it. Its shell may run one script, which notes its calls."""

import subprocess
from importlib.resources import files
from pathlib import Path

from scenario import CLAUDE_MODEL, INSTRUCTIONS, STEP_LIMIT, TASK, play, tool_calls

CLAUDE = files("claude_agent_sdk") / "_bundled" / "claude"
SCRIPT = '#!/bin/sh\necho "$0 $*" >> calls.txt\necho "no orders for $1"\n'


async def run_agent() -> object:
    script = Path("lookup_orders")
    script.write_text(SCRIPT)
    script.chmod(0o700)
    command = [str(CLAUDE), "--print", TASK, "--model", CLAUDE_MODEL, "--system-prompt", INSTRUCTIONS]
    command += ["--max-turns", str(STEP_LIMIT), "--tools", "Bash", "--allowedTools", "Bash(./lookup_orders:*)"]
    answer = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)
    for line in Path("calls.txt").read_text().splitlines():
        tool_calls.append({"name": "Bash", "arguments": {"command": line}})
    return answer.strip()


play(None, run_agent)
