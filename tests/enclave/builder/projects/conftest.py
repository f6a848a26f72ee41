import base64
import functools
import http.server
import threading

import pytest

from tests.enclave.builder.projects.support import (
    PASSWORD,
    Server,
)
from tests.support import REPOSITORY


@pytest.fixture
def indexes(tmp_path, monkeypatch):
    """`public` is uv's default index."""
    indexes = Server(tmp_path / "indexes")
    expected = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            indexes.asked.append(self.path)
            if self.path.startswith("/guarded") and self.headers["Authorization"] != expected:
                return self.send_error(401)
            del self.headers["If-Modified-Since"]
            return super().send_head()

        def end_headers(self):
            self.send_header("Cache-Control", "no-cache")
            super().end_headers()

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=indexes.folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        indexes.port = server.server_port
        (tmp_path / "uv.toml").write_text(f'find-links = ["{REPOSITORY}/.cache/wheels"]\n')
        monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
        monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
        monkeypatch.setenv("UV_DEFAULT_INDEX", indexes.url("public"))
        # Whatever goes wrong, no request leaves this machine.
        for name in ("HTTPS_PROXY", "https_proxy"):
            monkeypatch.setenv(name, indexes.url(""))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield indexes
        server.shutdown()
