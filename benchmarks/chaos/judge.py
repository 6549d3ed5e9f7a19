"""A reward service on loopback, which the benchmark can take away for a while."""

import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Judge(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/score"
        self.outage: str | None = None
        self.refused = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def go_away(self, outage: str, seconds: float, wait_until) -> None:
        """Fail every request, from the next one on, for this long."""
        self.outage, refused = outage, self.refused
        wait_until(lambda: self.refused > refused)
        time.sleep(seconds)
        self.outage = None


class _Handler(BaseHTTPRequestHandler):
    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # its replica was killed
            super().handle()

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        outage = self.server.outage
        self.server.refused += outage is not None
        if outage == "hangs up":
            return
        self.send_response({"answers 429": 429, "answers 503": 503, None: 200}[outage])
        if outage == "answers 429":
            self.send_header("Retry-After", "1")
        self.send_header("Content-Length", "1")
        self.end_headers()
        self.wfile.write(b"0")

    def log_message(self, *_) -> None:
        pass
