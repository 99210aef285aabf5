"""The commands that an operator runs."""

import time
from typing import Annotated

from batchmill.jobs import launch
from batchmill.jobs.cli import flags
from batchmill.jobs.cli.flags import option
from batchmill.jobs.errors import BatchmillError

_TROUBLES_SHOWN = 20


@flags.with_machine
def worker(
    queue: Annotated[str, option("NAME", "The queue to serve.")] = "default",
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
    flags.export_settings(
        store=store,
        redis=redis,
        lease_seconds=lease_seconds,
        checkpoint_seconds=checkpoint_seconds,
        models=models,
    )
    options = {"queue": queue, "exit_when_idle": exit_when_idle}
    metrics = (metrics_host, metrics_port) if metrics_port else None
    launch.replace_process(launch.command(launch.FLEET_WORKER, machine, **options, metrics=metrics))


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
