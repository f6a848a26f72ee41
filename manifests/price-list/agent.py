"""Answers GET /ITEM with its price. It speaks plain HTTP, and knows nothing of enclaves."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CENTS = {"lamp": 3450, "chair": 8900, "desk": 24000}


class Prices(BaseHTTPRequestHandler):
    def do_GET(self):
        if (cents := CENTS.get(self.path[1:])) is None:
            self.send_error(404)
            return
        body = json.dumps({"cents": cents}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """The host reads the console, and must not learn what is ordered."""


ThreadingHTTPServer(("127.0.0.1", 8000), Prices).serve_forever()
