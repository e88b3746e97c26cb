"""Byte ranges from a server that fails now and then."""

import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from servers import KEYS

from raytrain.errors import RaytrainError, UsageError
from raytrain.storage import ranges, s3

FILE = ranges.File(s3.parse("s3://lab/a.parquet"), 10, 0)


@pytest.fixture
def answers(monkeypatch):
    """The status and the body of each answer to come. A short body is cut off."""
    planned = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = planned.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", "3" if status == 206 else "0")
            self.send_header("Content-Range", "bytes 2-4/10")
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        for name, value in KEYS.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(ranges, "LONGEST_PAUSE_S", 0)
        yield planned
        server.shutdown()


def test_a_passing_fault_is_retried_without_a_draw_from_the_global_generator(answers):
    answers += [(503, b""), (206, b"2"), (206, b"234")]
    before = random.getstate()
    assert ranges.read(FILE, 2, 5)[0] == b"234"
    assert random.getstate() == before
    answers += [(403, b""), *[(500, b"")] * 10]
    with pytest.raises(UsageError, match="access is denied"):
        ranges.read(FILE, 2, 5)
    with pytest.raises(RaytrainError, match="in 10 attempts: status 500"):
        ranges.read(FILE, 2, 5)
