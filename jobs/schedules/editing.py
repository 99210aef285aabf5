"""Adding, pausing and removing schedules."""

import time
from collections.abc import Iterable
from contextlib import closing, suppress

from batchmill.jobs import errors
from batchmill.jobs.evaluation.execution.conclusion import check_baseline
from batchmill.jobs.evaluation.suites.plan import make_plan
from batchmill.jobs.evaluation.suites.suite import load_suite
from batchmill.jobs.inputs import GoodLine, read_lines
from batchmill.jobs.inputs.reader import template_for
from batchmill.jobs.options import MAX_SHORT_NAME, PREVIOUS_RUN, JobOptions, check_name, located
from batchmill.jobs.paths import expand
from batchmill.jobs.reuse import earlier
from batchmill.jobs.schedules import cron, registry
from batchmill.jobs.schedules.registry import Schedule
from batchmill.jobs.schedules.starting import files_at
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import Checksum
from batchmill.jobs.store.versioned import SECOND_FORMAT, check_store, new_token
from batchmill.jobs.streams import chunks_of
from batchmill.jobs.submit.sources import input_files


def draft(name: str, line: str, timezone: str, source: str, skip_if_running: bool) -> Schedule:
    """A schedule that is yet to be given its work."""
    if len(check_name(name, "schedule name")) > MAX_SHORT_NAME:
        raise errors.UsageError(f"A schedule's name has at most {MAX_SHORT_NAME} characters.")
    is_remote = source == "-" or source.startswith("s3://")
    return Schedule(
        name=name,
        token=new_token(),
        cron=" ".join(line.split()),
        timezone=timezone,
        kind="suite" if source.lower().endswith(".toml") else "input",
        source=source if is_remote else str(expand(source).absolute()),
        skip_if_running=skip_if_running,
        next_at=cron.next_due(line, timezone, time.time()),
    )


def add(store: Store, schedule: Schedule, options: JobOptions, replace: bool = False) -> Schedule:
    """Check the work, and copy whatever of it lies on this machine: a tick may run on any."""
    check_store(store)
    taken = errors.BatchmillError(f"The schedule {schedule.name!r} exists already: pass --replace.")
    if not replace and store.get(registry.key_of(schedule.name)):
        raise taken
    try:
        if schedule.kind == "suite":
            _take_suite(store, schedule, options)
        else:
            _take_input(store, schedule, options)
    except BaseException:
        with suppress(errors.StoreError):
            store.delete_folder(schedule.files_folder)
        raise
    while True:
        try:
            old, version = registry.read(store, schedule.name)
        except errors.Damaged as damage:
            old, version = None, damage.version
        if old and old.token == schedule.token:
            return old
        if version and not replace:
            store.delete_folder(schedule.files_folder)
            raise taken
        schedule.next_at = cron.next_due(schedule.cron, schedule.timezone, time.time())
        if old:
            _inherit(schedule, old)
        if store.swap(registry.key_of(schedule.name), schedule.encode(), version):
            if old:
                store.delete_folder(old.files_folder)
            elif version:
                _delete_other_copies(store, schedule)
            return schedule


def remove(store: Store, name: str) -> None:
    """Remove a schedule. Its runs stay, and those under way go on."""
    folder = registry.files_folder_of(name)
    with suppress(errors.UnknownFormat):
        schedule = registry.read(store, name)[0]
        if schedule is None:
            raise registry.ScheduleNotFound(name)
        folder = schedule.files_folder
    store.delete(registry.key_of(name))
    store.delete_folder(folder)


def pause(store: Store, name: str) -> Schedule:
    return registry.update(store, name, lambda schedule: setattr(schedule, "next_at", None))


def resume(store: Store, name: str) -> Schedule:
    """End a pause. The due times that passed during it get no runs."""

    def change(schedule: Schedule) -> None:
        if schedule.paused:
            schedule.next_at = cron.next_due(schedule.cron, schedule.timezone, time.time())

    return registry.update(store, name, change)


def _delete_other_copies(store: Store, schedule: Schedule) -> None:
    """Delete the files of a damaged schedule of this name, which cannot say where they are."""
    for entry in store.entries(registry.files_folder_of(schedule.name)):
        if not entry.key.startswith(schedule.files_folder):
            store.delete(entry.key)


def _inherit(schedule: Schedule, old: Schedule) -> None:
    """A replacement loses no run and no due time, and does not end a pause."""
    schedule.claim, schedule.runs = old.claim, old.runs
    if old.paused or (old.cron, old.timezone) == (schedule.cron, schedule.timezone):
        schedule.next_at = old.next_at


def _take_suite(store: Store, schedule: Schedule, options: JobOptions) -> None:
    if given := options.model_dump(exclude_defaults=True):
        flag = "--" + next(iter(given)).replace("_", "-")
        raise errors.UsageError(
            f"{flag} is for a plain input; a suite has its settings in its file."
        )
    suite = load_suite(schedule.source)
    check_baseline(store, suite)
    schedule.format = make_plan(suite).format
    if not schedule.source.startswith("s3://"):
        schedule.suite = suite.model_dump(mode="json")
    _copy_local(store, schedule, sorted(suite.data_addresses()))


def _take_input(store: Store, schedule: Schedule, options: JobOptions) -> None:
    if options.reuse and options.reuse != PREVIOUS_RUN:
        earlier.named(store, options.reuse, may_be_folder=False)  # a tick may run on any machine
    model = options.model and options.choice_for(options.model).located()
    base = options.base and located(options.base)
    schedule.options = options.model_copy(update={"model": model, "base": base})
    template = template_for(options)
    if options.needs_second_format or (template and template.fills_messages):
        schedule.format = SECOND_FORMAT
    if options.priority != "normal":  # the first release can run its jobs, but cannot read it
        schedule.format = SECOND_FORMAT
    _copy_local(store, schedule, [schedule.source])
    reason = "it holds no requests."
    for line in read_lines(files_at(store, schedule, schedule.source), options):
        if isinstance(line, GoodLine):
            if line.needs_second_format:  # an earlier release's tick would fail such lines
                schedule.format = SECOND_FORMAT
            return
        reason = f"line {line.line}: {line.message}"
    raise errors.InputRefused(f"Nothing in {schedule.source} could run: {reason}")


def _copy_local(store: Store, schedule: Schedule, addresses: Iterable[str]) -> None:
    for number, address in enumerate(each for each in addresses if not each.startswith("s3://")):
        keys = schedule.copies[address] = {}
        for file in input_files(address):
            key = keys[file.name] = f"{schedule.files_folder}{number}-{len(keys)}"
            checksum = Checksum()
            with closing(file.open()) as stream, store.upload(key) as upload:
                for block in chunks_of(stream):
                    upload.write(block)
                    checksum.update(block)
                upload.commit()
            schedule.checksums[key] = str(checksum)
