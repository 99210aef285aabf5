"""The commands that an operator runs."""

import json
import os
import shlex
import sys
import time
from typing import Annotated, Literal

import typer

from batchmill.jobs import launch
from batchmill.jobs.cli import flags, report
from batchmill.jobs.cli.flags import option
from batchmill.jobs.errors import BatchmillError, UsageError
from batchmill.jobs.paths import LOCAL_STORE

_TROUBLES_SHOWN = 20


@flags.with_machine
def worker(
    queue: Annotated[list[str] | None, option("NAME", "The queue. Default: default.")] = None,
    exit_when_idle: Annotated[
        float | None, option("SECONDS", "Exit after so long with no job to work on.", min=0)
    ] = None,
    metrics_port: Annotated[
        int | None, option("N", "Serve Prometheus metrics.", min=1, max=65535)
    ] = None,
    metrics_host: Annotated[str, option("ADDRESS", "Where the metrics listen.")] = "127.0.0.1",
    *,
    machine: flags.MachineOptions,
    store: flags.Store = None,
    redis: flags.Redis = None,
    lease_seconds: flags.LeaseSeconds = None,
    checkpoint_seconds: flags.CheckpointSeconds = None,
    models: flags.Models = None,
) -> None:
    """Run a worker, which leases shards from the store and runs them."""
    flags.export_settings(store=store, redis=redis, models=models)
    flags.export_settings(lease_seconds=lease_seconds, checkpoint_seconds=checkpoint_seconds)
    options = {"queue": flags.one_queue(queue), "exit_when_idle": exit_when_idle}
    metrics = (metrics_host, metrics_port) if metrics_port else None
    launch.replace_process(launch.command(launch.FLEET_WORKER, machine, **options, metrics=metrics))


def workers(as_json: flags.AsJson = False, store: flags.Store = None) -> None:
    """List the living workers, and the queues whose jobs have none."""
    from batchmill.jobs.state.waiting_reason import why_unserved

    client = flags.connect(store)
    living = client.workers()
    if as_json:
        print(json.dumps([worker.model_dump(mode="json") for worker in living], indent=2))
    elif living:
        print(report.worker_listing(living))
    else:
        print("No worker is running.", file=sys.stderr)
    for advice in why_unserved(client.store, living):
        print(report.plain(f"Jobs wait. {advice}"), file=sys.stderr)


def tick(
    every: Annotated[float | None, option("SECONDS", "Repeat until stopped.", min=0.1)] = None,
    store: flags.Store = None,
    redis: flags.Redis = None,
    lease_seconds: flags.LeaseSeconds = None,
) -> None:
    """Drain the inbox, fire schedules, requeue unowned shards and expire jobs."""
    from batchmill.jobs import logs
    from batchmill.jobs.store.versioned import check_store
    from batchmill.jobs.tick import Tick
    from batchmill.jobs.webhooks import webhook

    flags.export_settings(lease_seconds=lease_seconds)
    client = flags.connect(store, redis)
    logs.use_json()
    if every is None:
        check_store(client.store)
    while True:
        done = Tick(client).run()
        if every is None:
            webhook.finish_calls(lambda: False)
            if done.troubles:
                raise BatchmillError("\n".join(done.troubles[:_TROUBLES_SHOWN]))
        for trouble in done.troubles:
            logs.warning("tick_incomplete", trouble)
        logs.info("tick", "A tick has ended.", **done.counts)
        if every is None:
            return
        time.sleep(every)


@flags.with_machine
def serve(
    host: Annotated[
        str, option("ADDRESS", "Any but loopback needs BATCHMILL_API_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, option("N", "0 takes a free one.", min=0, max=65535)] = 8000,
    with_worker: Annotated[
        bool, typer.Option("--with-worker", help="Also run a worker, with the machine options.")
    ] = False,
    alias: Annotated[
        list[str] | None,
        option(
            "NAME=MODEL",
            "Then any of ,base= ,revision= ,quantize= ,dtype= ,kv_dtype= ,queue=. "
            "Or BATCHMILL_ALIASES.",
        ),
    ] = None,
    queues: Annotated[
        list[str] | None,
        typer.Option(
            "--queue", metavar="NAME", help="For batches whose alias names none. Default: default."
        ),
    ] = None,
    sampling_defaults: Annotated[
        Literal["openai", "model"], typer.Option(help="For the batches that do not say.")
    ] = "openai",
    max_file_mb: Annotated[
        int, option("MB", "The largest upload.", min=1, envvar="BATCHMILL_MAX_FILE_MB")
    ] = 4096,
    *,
    machine: flags.MachineOptions,
    store: flags.Store = None,
    redis: flags.Redis = None,
    models: flags.Models = None,
) -> None:
    """Serve the OpenAI Files and Batches API, and the dashboard."""
    from batchmill.jobs import logs
    from batchmill.jobs.client import Client
    from batchmill.jobs.options import check_name
    from batchmill.jobs.server import process
    from batchmill.jobs.server.admission import Admission, parse_aliases
    from batchmill.jobs.server.app import create_app

    api_key, queue = _api_key(host), flags.one_queue(queues)
    if machine != flags.machine() and not with_worker:
        raise UsageError("The machine options are for a worker: add --with-worker.")
    if with_worker and not store and not os.environ.get("BATCHMILL_STORE"):
        store = LOCAL_STORE
    flags.export_settings(store=store, redis=redis, models=models)
    client = Client()
    check_name(queue, "queue name")
    aliases = parse_aliases(alias or _aliases_in_environment(), queue, client.settings)

    listener = process.listen(host, port)
    client.check()
    logs.use_json()
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    message = f"The dashboard is at {url}, and the API at {url}/v1."
    logs.info("server_started", message, url=url, store=client.store.address)
    for name, entry in aliases.items():
        if with_worker and entry.queue != queue:
            need = f"a worker of its own, for the queue {entry.queue!r}"
            logs.warning("queue_unserved", f"The alias {name!r} needs {need}.")
    admission = Admission(client.settings, aliases, queue, sampling_defaults)
    app = create_app(client, admission, api_key, max_file_mb << 20)
    worker = launch.command(launch.FLEET_WORKER, machine, queue=queue)
    raise typer.Exit(process.run(app, listener, worker if with_worker else None))


def _api_key(host: str) -> str | None:
    from batchmill.jobs.server.guard import is_loopback
    from batchmill.jobs.settings import Settings

    secret = Settings.load().api_key
    key = secret and secret.get_secret_value().strip()  # a mounted secret may end in a line break
    if not key and not is_loopback(host):
        raise UsageError(
            f"Other machines could reach {host!r}: set BATCHMILL_API_KEY, or listen on 127.0.0.1."
        )
    return key or None


def _aliases_in_environment() -> list[str]:
    try:
        return shlex.split(os.environ.get("BATCHMILL_ALIASES", ""))
    except ValueError as error:
        raise UsageError(f"BATCHMILL_ALIASES: {error}.") from None
