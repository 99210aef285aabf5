"""An HTTP proxy in front of an S3 server, which counts requests and misbehaves on demand."""

import http.client
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

_ERRORS = {"throttle": (503, "SlowDown"), "fail": (500, "InternalError"), "full": (507, "Full")}


class Refusal(NamedTuple):
    status: int
    code: str
    message: str = ""


class Without(NamedTuple):
    """The server does not see this header or query parameter."""

    name: str


class Call(NamedTuple):
    method: str
    path: str  # with the query
    is_conditional: bool
    headers: http.client.HTTPMessage

    @property
    def kind(self):
        return "LIST" if "list-type=2" in self.path else self.method


class Proxy(ThreadingHTTPServer):
    """`rule(call)` may block, and returns None to pass the call on, a Refusal, a Without, or:

    drop           close the connection before the server sees the request
    lose_reply     let the server do it, then close the connection
    cut_body       send half of the reply's body
    unconditional  strip If-Match and If-None-Match
    throttle, fail, full   answer with an error
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = port
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls = []
        self.faults = Counter()
        self.heal()

    def heal(self):
        self.rule = lambda call: None

    def handle_error(self, *_):
        """Clients get killed all the time."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        conditions = headers.keys() & {"If-Match", "If-None-Match"}
        call = Call(self.command, unquote(self.path), bool(conditions), self.headers)
        self.server.calls.append(call)
        fault = self.server.rule(call) if len(body) == size else "drop"
        self.server.faults[fault] += 1
        self.close_connection = fault in ("drop", "lose_reply", "cut_body")
        if fault in _ERRORS or isinstance(fault, Refusal):
            status, code, message = Refusal(*_ERRORS.get(fault, fault))
            error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
            self.answer(status, [], error.encode())
        elif fault != "drop":
            if fault == "unconditional":
                headers = self.signed_anew(headers, conditions, body)
            elif isinstance(fault, Without):
                self.path = re.sub(f"&{fault.name}=[^&]*", "", self.path)
                headers = self.signed_anew(headers, {fault.name}, body)
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
            upstream.request(self.command, self.path, body, headers)
            reply = upstream.getresponse()
            content = reply.read()
            upstream.close()
            if fault != "lose_reply":
                self.answer(reply.status, reply.getheaders(), content, fault == "cut_body")

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = relay

    def signed_anew(self, headers, without, body):
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        from testkit.services import ACCESS_KEY, SECRET_KEY

        kept = {name: it for name, it in headers.items() if name not in {"Authorization", *without}}
        request = AWSRequest(self.command, self.server.url + self.path, kept, body)
        S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1").add_auth(request)
        return dict(request.headers.items())

    def answer(self, status, headers, content, is_cut=False):
        self.send_response_only(status)
        headers = {name.title(): value for name, value in headers}
        headers.pop("Transfer-Encoding", None)
        if self.command != "HEAD":
            headers["Content-Length"] = str(len(content))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if is_cut else content)


@contextmanager
def s3_proxy(s3):
    with Proxy(s3.port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
