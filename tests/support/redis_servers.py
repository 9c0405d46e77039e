"""Real Redis servers on this host."""

import os
import signal
import subprocess
from contextlib import contextmanager

import redis

from tests.support.programs import program
from tests.support.servers import free_port


class RedisServer:
    def __init__(self, folder, *options):
        self.port = free_port()
        self.url, self.client = f"redis://127.0.0.1:{self.port}", redis.Redis("127.0.0.1", self.port)
        command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *options]
        self._process = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
        assert any("Ready to accept" in line for line in self._process.stdout)

    @contextmanager
    def stalled(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.client.close()
        self._process.kill()
        self._process.communicate()
