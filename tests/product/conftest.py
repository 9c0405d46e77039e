import sys
from functools import cache

import pytest

from tests.support.interpreters import SDKS, Agent, build
from tests.support.receivers import Receiver
from tests.support.servers import Server, free_port


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A real `loopwatch serve`, with gRPC, a Slack receiver and a webhook receiver."""
    with Receiver() as slack, Receiver() as hook:
        channels = {"LOOPWATCH_SLACK_WEBHOOK_URL": slack.url, "LOOPWATCH_WEBHOOK_URL": hook.url}
        with Server(tmp_path_factory.mktemp("server"), grpc_port=free_port(), **channels) as running:
            running.slack, running.hook = slack, hook
            yield running


@pytest.fixture(scope="session")
def interpreters(tmp_path_factory):
    """Builds the environment for one of `SDKS` on first use, and returns its Python."""
    return cache(lambda sdk: build(tmp_path_factory.mktemp(sdk), SDKS[sdk]))


@pytest.fixture(params=["installed", *SDKS])
def agent(request, receiver):
    """Runs a script in this environment, and in ones that have only the base install and the oldest or newest SDK."""
    if request.param == "installed":
        return Agent(sys.executable, receiver)
    return Agent(request.getfixturevalue("interpreters")(request.param), receiver)
