"""The table of commands. Their modules import what is slow inside the commands."""

import typer

from batchmill.jobs.cli import (
    doctor,
    estimate,
    evaluate,
    fleet,
    manage,
    prune,
    schedule,
    start,
    validate,
)

app = typer.Typer(
    help="A serverless batch worker for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.command()(start.run)
app.command()(start.submit)
app.command()(validate.validate)
app.command()(estimate.estimate)
app.command()(manage.status)
app.command("list")(manage.list_jobs)
app.command()(manage.wait)
app.command()(manage.results)
app.command()(manage.cancel)
app.command()(manage.retry)
app.command()(manage.delete)
app.command()(prune.prune)
app.command()(fleet.worker)
app.command()(fleet.workers)
app.command()(fleet.tick)
app.command()(doctor.doctor)
app.command()(doctor.bench)
app.command("eval")(evaluate.evaluate)
app.command()(evaluate.report)
app.command()(evaluate.compare)
app.add_typer(schedule.app, name="schedule")
app.command("lm-eval", context_settings=evaluate.PASS_ALL, add_help_option=False)(evaluate.harness)
app.command()(fleet.serve)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("batchmill"))
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Print the version."
    ),
) -> None:
    pass
