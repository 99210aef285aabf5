"""The Celery consumer, against real Redis servers."""

import json
import ssl
import subprocess
import tempfile
import threading
from contextlib import contextmanager

import pytest
from celery import Celery
from celery.worker import state

from batchmill.jobs.broker.queues import Queues
from batchmill.worker.entrypoints.celery_app import Consumer, broker_settings, create_app
from testkit.services import eventually, free_port, program, redis_server

PASSWORD = "a;b@c/d?%41"
QUOTED = "a;b%40c%2Fd%3F%2541"


@pytest.fixture(scope="module")
def server():
    """It has a socket, and a user who may touch only Batchmill's keys."""
    with tempfile.TemporaryDirectory() as folder, redis_server("--unixsocket", f"{folder}/r") as it:
        rights = ["on", f">{PASSWORD}", "~batchmill:*", "&batchmill:*", "+@all"]
        it.client.execute_command("ACL", "SETUSER", "mill", *rights)
        it.socket = f"{folder}/r"
        yield it


@contextmanager
def consuming(url):
    """An event that is set when a message has woken the consumer."""
    woken = threading.Event()
    consumer = Consumer(create_app(url, "small", woken.set), "test")
    try:
        yield woken
    finally:
        consumer.stop(timeout=60)
        state.should_stop = None


def first_message(url):
    """What Celery finds on the queue, once the client has put a message there."""
    Queues(url).wake("small", 1)
    app = Celery(set_as_current=False, fixups=[])
    app.conf.update(broker_settings(url))
    with app.connection_for_read() as connection:
        connection.ensure_connection(max_retries=0)
        message = connection.default_channel.basic_get("batchmill:queue:small", no_ack=True)
    return message.headers["task"], message.decode()


@pytest.mark.parametrize(
    "url",
    [
        "redis://127.0.0.1:{port}?db=3",
        "redis://127.0.0.1:{port}/4?protocol=3&socket_timeout=9",
        "redis://127.0.0.1:{port}/5?username=mill&password={password}",
        "redis://mill:{password}@127.0.0.1:{port}/6",
        "unix://{socket}?db=7",
        "unix://mill:{password}@{socket}?db=8",
    ],
)
def test_celery_reads_a_url_as_the_client_does(server, url):
    url = url.format(port=server.port, socket=server.socket, password=QUOTED)
    assert first_message(url) == ("batchmill.wake", [[], {}, {}])


def test_celery_checks_the_server_s_certificate(tmp_path):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [program("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    files = "--tls-key-file", key, "--tls-cert-file", certificate
    with redis_server("--tls-port", str(port), "--tls-auth-clients", "no", *files):
        url = f"rediss://127.0.0.1:{port}/1"
        assert first_message(f"{url}?ssl_ca_certs={certificate}")[0] == "batchmill.wake"
    assert broker_settings(url)["broker_use_ssl"] == {"ssl_cert_reqs": ssl.CERT_REQUIRED}


def test_another_applications_tasks_and_settings_are_left_alone(server, monkeypatch):
    theirs = {"body": "", "headers": {}, "properties": {"delivery_info": {}}}
    server.client.hset("unacked", "tag", json.dumps([theirs, "", "celery"]))
    server.client.zadd("unacked_index", {"tag": 1})
    monkeypatch.setenv("CELERY_BROKER_URL", f"redis://127.0.0.1:{server.port}/9")
    with consuming(server.url) as woken:
        Queues(server.url).wake("small", 1)
        eventually(woken.is_set, timeout=60)
    assert set(server.client.keys()) == {b"unacked", b"unacked_index", b"batchmill:queues"}


def test_a_user_with_rights_to_batchmills_keys_alone_is_woken(server):
    url = f"redis://mill:{QUOTED}@127.0.0.1:{server.port}/1"
    with consuming(url) as woken:
        Queues(url).wake("small", 1)
        eventually(woken.is_set, timeout=60)
    assert server.client.acl_log() == []
