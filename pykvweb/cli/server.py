"""Serves a fixed list of files to the browser, on loopback only."""

import io
import secrets
import shutil
import threading
import urllib.parse
from collections.abc import Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath

from pykvweb.closing import Closing

Files = Mapping[str, Path | bytes]

_TYPES = {".html": "text/html", ".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm"}


class FileServer(Closing):
    """Every path lies under a random prefix, so other pages and users of this machine cannot read a private model."""

    def __init__(self, files: Files) -> None:
        prefix = f"/{secrets.token_urlsafe(16)}/"
        by_path = {prefix + name: content for name, content in files.items()}

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                path = urllib.parse.unquote(self.path)
                content = by_path.get(path)
                if content is None:
                    self.send_error(404)
                    return
                with (
                    suppress(ConnectionError),
                    io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file,
                ):
                    self.send_response(200)
                    self.send_header("Content-Type", _TYPES.get(PurePosixPath(path).suffix, "application/octet-stream"))
                    self.send_header("Content-Length", str(file.seek(0, io.SEEK_END)))
                    self.send_header("Cache-Control", "no-store")
                    self.end_headers()
                    file.seek(0)
                    shutil.copyfileobj(file, self.wfile, 1 << 20)

            def log_message(self, format: str, *args: object) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}{prefix}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
