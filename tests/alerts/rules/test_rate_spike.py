from tests.support.story import NOON, Story, loop, report


def day_of_runs(troubled_before):
    runs = [Story(at=NOON - (n + 1) * 1900, service_version="1.0") for n in range(40)]
    return [story.call(times=3 if n < troubled_before else 1).finish() for n, story in enumerate(runs)]


def spikes(*stories):
    return [alert for alert in report(*stories).alerts if alert.rule == "rate_spike"]


def test_a_rate_spike_names_the_new_version():
    [alert] = spikes(*day_of_runs(1), *(loop(at=NOON + n, service_version="1.1") for n in range(5)))
    assert (alert.version, alert.count) == ("1.1", 5)
    assert "version 1.1 is new" in alert.summary


def test_no_spike_on_few_runs_on_the_usual_share_or_with_no_day_before():
    recent = [loop(at=NOON + n, service_version="1.0") for n in range(5)]
    assert spikes(*day_of_runs(1), *recent[:4]) == spikes(*day_of_runs(20), *recent) == spikes(*recent) == []
    assert "version" not in spikes(*day_of_runs(1), *recent)[0].summary


def test_a_backtest_finds_the_spike_that_fired_and_drops_it_under_a_higher_bar(start):
    server = start()
    server.send(*(Story(at=server.now - 9).finish() for _ in range(20))).wait(7200)
    server.send(*(loop(at=server.now - 9) for _ in range(5))).wait(20).wait(4000)

    def backtest(**settings):
        body = {"since": "1d", "settings": {"rules": {"rate_spike": settings}}}
        result = server.http.post("/api/backtest", json=body).json()
        return result["added"], [alert["rule"] for alert in result["removed"]], result["unchanged"]

    assert backtest() == ([], [], {"tool_loop": 5, "rate_spike": 1})
    assert backtest(min_runs=6) == ([], ["rate_spike"], {"tool_loop": 5})
