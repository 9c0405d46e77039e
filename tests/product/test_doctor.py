import pytest

from loopwatch import doctor
from tests.support.interpreters import PATHS, on_one_sdk
from tests.support.servers import Server, free_port, loopwatch, run

TOKEN = "the-ingest-token-" * 2


@pytest.fixture(scope="module")
def guarded_server(tmp_path_factory):
    tokens = {"LOOPWATCH_INGEST_TOKEN": TOKEN, "LOOPWATCH_ADMIN_TOKEN": "the-admin-token-" * 2}
    with Server(tmp_path_factory.mktemp("server"), grpc_port=free_port(), **tokens) as running:
        yield running


@pytest.fixture
def examine(monkeypatch, capsys):
    def examine(*arguments, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return doctor.main(arguments), capsys.readouterr().out

    return examine


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize(
    ("token", "finding"),
    [(TOKEN, "takes spans, with this token"), ("wr0ng", "refuses the token"), ("", "wants a token")],
)
def test_it_says_whether_the_server_takes_the_token(guarded_server, examine, protocol, token, finding):
    address = {"LOOPWATCH_ENDPOINT": guarded_server.url}
    if protocol == "grpc":
        url = f"http://127.0.0.1:{guarded_server.grpc_port}"
        address = {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_ENDPOINT": url}
    status, printed = examine(LOOPWATCH_INGEST_TOKEN=token, **address)
    assert finding in printed and TOKEN not in printed and "wr0ng" not in printed
    assert ("LangChain" in printed, "may be another backend's" in printed) == (True, protocol == "grpc")
    assert status == (0 if (protocol, token) == ("http", TOKEN) else 1)


@pytest.mark.parametrize("address", ["http://me:s3cret@127.0.0.1:{}/s3cret?key=s3cret", "http://127.0.0.1:s3cret"])
def test_an_address_that_fails_is_a_problem_and_its_secrets_stay_out(examine, caplog, address):
    status, printed = examine("--endpoint", address.format(free_port()), OTEL_EXPORTER_OTLP_HEADERS="s3cret")
    assert status == 1 and "PROBLEM" in printed and "s3cret" not in printed + caplog.text


@on_one_sdk
def test_it_runs_on_the_base_install_and_names_a_missing_instrumentor(agent, receiver, tmp_path):
    def examine():
        variables = {"LOOPWATCH_ENDPOINT": receiver.address, "PYTHONPATH": f"{PATHS}:{tmp_path}"}
        return run(agent.python, "-m", "loopwatch", "doctor", **variables)

    done = examine()
    assert (done.returncode, done.stderr) == (0, "")
    assert "No known model client" in done.stdout and "is not Loopwatch itself" in done.stdout
    (tmp_path / "anthropic-1.0.dist-info").mkdir()
    (tmp_path / "anthropic-1.0.dist-info/METADATA").write_text("Name: anthropic\nVersion: 1.0\n")
    done = examine()
    assert done.returncode == 1 and "pip install openinference-instrumentation-anthropic" in done.stdout
    assert "loopwatch doctor" in run(agent.python, "-m", "loopwatch", "--help", PYTHONPATH=PATHS).stdout


def test_the_help_lists_it():
    assert "doctor" in loopwatch("--help").stdout
