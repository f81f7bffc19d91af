"""An HTTP proxy before the S3 server, which fails requests as a test tells it to."""

import contextlib
import http.client
import http.server
import threading
import time


class Proxy(http.server.ThreadingHTTPServer):
    """`fault_for` gets each request's method and path, and returns a fault or None.

    The faults are "503", "cut" (the connection closes within a body), "slow", "hang", and for a
    listing "stale" (the first answer to that request is given again).
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = (
            server.removeprefix("http://"),
            f"http://127.0.0.1:{self.server_port}",
        )
        self.fault_for = lambda method, path: None
        self.expired = None  # a part of the Authorization header of the credentials to refuse
        self.listings, self.faults, self.requests = {}, [], []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients are killed in the middle of requests."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def forward(self):
        proxy, size = self.server, int(self.headers.get("Content-Length", 0))
        proxy.requests.append((self.command, self.path))
        if fault := proxy.fault_for(self.command, self.path):
            proxy.faults.append(fault)
        self.close_connection = fault in ("cut", "hang")
        body = self.rfile.read(size // 2 if fault == "cut" else size)
        if fault == "hang":
            self.rfile.read()
            return
        if proxy.expired and proxy.expired in self.headers["Authorization"]:
            self.reply(400, [], b"<Error><Code>ExpiredToken</Code><Message>Old</Message></Error>")
            return
        if fault == "503":
            self.reply(503, [], b"<Error><Code>SlowDown</Code><Message>Slow</Message></Error>")
            return
        time.sleep(0.2 * (fault == "slow"))
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with contextlib.closing(http.client.HTTPConnection(proxy.upstream, timeout=60)) as server:
            server.request(self.command, self.path, body, headers)
            if len(body) < size:
                return
            answer = server.getresponse()
            found = answer.status, answer.getheaders(), answer.read()
        if "list-type" in self.path:
            first = proxy.listings.setdefault(self.path, found)
            found = first if fault == "stale" else found
        self.reply(*found, is_cut=fault == "cut")

    def reply(self, status, headers, body, is_cut=False):
        self.send_response_only(status)
        length = dict(headers).get("Content-Length", 0) if self.command == "HEAD" else len(body)
        for name, value in headers:
            if name not in ("Content-Length", "Transfer-Encoding", "Connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", length)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if is_cut else body)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward
