"""The few calls of the Hugging Face hub that reading a data set or a model needs, served on loopback from a folder."""

import json
import re
import threading
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def describe(self, path):
        data = path.read_bytes() if path.is_file() else b""
        kind = "file" if path.is_file() else "directory"
        name = str(path.relative_to(self.server.folder))
        return {"type": kind, "path": name, "size": len(data), "oid": sha1(data).hexdigest()}

    def do_GET(self):
        url, folder = urlsplit(self.path), self.server.folder
        route = rf"(?:/api)?(?:/datasets)?/{self.server.name}(?:/([\w-]+)/[^/]+/?(.*))?"
        if not (found := re.fullmatch(route, unquote(url.path))):
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        call, path = found[1], folder / (found[2] or "")
        if not path.exists():
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        if call == "resolve":
            return self.send_file(path)
        if call == "tree":
            entries = path.rglob("*") if "recursive=true" in url.query.lower() else path.iterdir()
            value = list(map(self.describe, sorted(entries)))
        elif call == "paths-info":
            names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            value = [self.describe(folder / name) for name in names if (folder / name).exists()]
        else:
            value = {"id": self.server.name, "sha": COMMIT}
        return self.answer(200, json.dumps(value).encode(), {})

    do_HEAD = do_POST = do_GET

    def send_file(self, path):
        data, headers = path.read_bytes(), {"ETag": self.describe(path)["oid"]}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.answer(200, data, headers)
        return self.answer(206, data[int(wanted[1]) : int(wanted[2] or len(data)) + 1], headers)

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body), "X-Repo-Commit": COMMIT}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(name, folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.name, server.folder = name, folder
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
