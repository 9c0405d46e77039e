"""A real nginx, with every limit at its default."""

import socket
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

from tests.support.programs import program
from tests.support.servers import eventually, free_port

CONFIG = """daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass http://{upstream}; }}
    }}
}}
"""


@contextmanager
def behind_nginx(url, folder):
    """Yields the same URL, through nginx."""
    upstream, port = urlsplit(url).netloc.rpartition("@")[2], free_port()
    (folder / "nginx.conf").write_text(CONFIG.format(port=port, upstream=upstream))

    def is_listening():
        assert process.poll() is None, (folder / "error.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as process:
        try:
            eventually(is_listening)
            yield url.replace(upstream, f"127.0.0.1:{port}")
        finally:
            process.kill()
