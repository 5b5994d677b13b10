"""What the tests that start a sandbox share. They reach only servers of their own."""

import http.server
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.real.conftest import has_routes

AGENT = [sys.executable, "-IS", str(Path(__file__).with_name("sh_agent.py"))]


def _why_no_bubblewrap():
    """Ubuntu's desktop and many containers have the program, and deny it its namespaces."""
    if not shutil.which("bwrap"):
        return "needs bubblewrap: no `bwrap` on PATH"
    trial = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    tried = subprocess.run(trial, capture_output=True, text=True, check=False)
    return f"bubblewrap cannot work here: {tried.stderr.strip()}" if tried.returncode else ""


_OBSTACLE = _why_no_bubblewrap()
needs_bubblewrap = pytest.mark.skipif(bool(_OBSTACLE), reason=_OBSTACLE)
needs_no_network = pytest.mark.skipif(
    sys.platform != "linux" or has_routes(), reason="needs a namespace: run `make test-sandbox`"
)


class _Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello")

    def log_message(self, *_):
        pass


@contextmanager
def web_server():
    """Say hello on the loopback, and yield the port."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Hello) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
