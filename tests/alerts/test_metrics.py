"""`/metrics` as Prometheus reads it."""

import json
import subprocess

from tests.support.programs import program
from tests.support.story import loop


def promtool(*arguments, text=None):
    done = subprocess.run([program("promtool"), *arguments], input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_metrics_and_increase_sees_a_first_alert(start, tmp_path):
    server = start()
    server.slack.status = 500
    scrapes = [server.page("/metrics")]
    server.send(loop(), loop(service='a "b"\\\n'))
    scrapes += [server.page("/metrics"), server.page("/metrics")]
    promtool("check", "metrics", text=scrapes[-1])

    samples = [dict(line.rsplit(" ", 1) for line in text.splitlines() if line[0] != "#") for text in scrapes]
    counters = (
        'loopwatch_alerts_total{rule="tool_loop",service="shop"}',
        'loopwatch_tool_loops_total{service="shop",tool="search"}',
    )
    cases = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": " ".join(each.get(name, "_") for each in samples)}],
            "promql_expr_test": [
                {"expr": f"count(increase({name}[5m]) > 0)", "eval_time": "2m", "exp_samples": [{"value": 1}]}
            ],
        }
        for name in counters
    ]
    (tmp_path / "cases.yml").write_text(json.dumps({"tests": cases}))
    promtool("test", "rules", tmp_path / "cases.yml")
