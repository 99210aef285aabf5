import ssl
import tempfile

from kombu import Connection

from batchmill.jobs.queue import Queues, queue_key
from batchmill.worker.tasks import broker_url
from testkit.services import redis_server


def test_celery_finds_the_client_s_message_over_a_unix_socket():
    with tempfile.TemporaryDirectory() as folder, redis_server("--unixsocket", f"{folder}/r"):
        url = f"unix://{folder}/r?db=2"
        Queues(url).wake("small", 1)
        with Connection(broker_url(url)) as connection:
            message = connection.default_channel.basic_get(queue_key("small"), no_ack=True)
    assert (message.headers["task"], message.decode()) == ("batchmill.wake", [[], {}, {}])


def test_celery_checks_the_server_s_certificate():
    assert Connection(broker_url("rediss://host/0")).ssl == {"ssl_cert_reqs": ssl.CERT_REQUIRED}
