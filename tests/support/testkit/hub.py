"""A model hub on loopback that serves files by name, and can be made to misbehave."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Hub:
    def __init__(self):
        self.url = None
        self.commits = {}  # (repository, commit or branch) -> (commit, files)
        self.requests = []  # (method, file name)
        self.status = None  # answers the requests that `affects` picks, if set
        self.affects = lambda method, name: True
        self.error_headers = {}
        self.before_sending = lambda name, data: data

    def publish(self, repository, folder, branch="main"):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[repository, branch] = self.commits[repository, commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server.hub
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        if name:
            hub.requests.append((self.command, name))
        commit, files = hub.commits.get((repository, unquote(revision)), (None, {}))
        status = hub.status if hub.affects(self.command, name) else None
        found = name in files and not status
        self.send_response(200 if found else status or 404)  # a bare 404, as mirrors give
        for header in hub.error_headers.items() if status else ():
            self.send_header(*header)
        if found:
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha256(files[name]).hexdigest()}"')
        self.send_header("Content-Length", len(files[name]) if found else 0)
        self.end_headers()
        if found and self.command == "GET":
            self.wfile.write(hub.before_sending(name, files[name]))

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def mock_hub():
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub()
        server.hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
