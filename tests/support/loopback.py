"""An HTTP server on the loopback interface that serves bytes, with ranges and planned faults."""

import re
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class FileServer:
    """Use as a context manager. `files` maps a path such as "/a.zip" to its bytes.

    Each request uses up one of `faults`: an HTTP status to answer with, or ("drop", n) to close
    the connection after n bytes. `requests` records (method, path, Range header), and `served`
    the bytes of content for each path. While `rate_limit` holds headers, each request is refused
    with them and HTTP 429 `refusals` times before it is answered.
    """

    def __init__(self):
        self.files, self.faults, self.requests = {}, [], []
        self.honours_range, self.served = True, Counter()
        self.rate_limit, self.refusals, self._refused = None, 1, Counter()

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, query, body):
        """The status, headers and content for a request."""
        return (200, {}, self.files[path]) if path in self.files else (404, {}, b"")

    def is_limited(self, request):
        if self.rate_limit is None:
            return False
        self._refused[request] = (self._refused[request] + 1) % (self.refusals + 1)
        return self._refused[request] > 0


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        owner, address = self.server.owner, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        owner.requests.append((self.command, unquote(address.path), self.headers["Range"]))
        fault = owner.faults.pop(0) if owner.faults else None
        status, headers, content = owner.answer(unquote(address.path), address.query, body)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if owner.is_limited((self.command, self.path, self.headers["Range"], body)):
            status, headers, content = 429, owner.rate_limit, b'{"error": "Too many requests."}'
        elif isinstance(fault, int):
            status, content = fault, b""
        elif wanted and status == 200 and owner.honours_range:
            start, size = int(wanted[1]), len(content)
            content = content[start : int(wanted[2] or size) + 1]
            status = 206 if content else 416
            headers["Content-Range"] = f"bytes {start}-{start + len(content) - 1}/{size}"
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            owner.served[unquote(address.path)] += len(content)
            with suppress(ConnectionError):
                self.wfile.write(content[: fault[1]] if isinstance(fault, tuple) else content)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass
