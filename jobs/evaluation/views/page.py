"""report.html: one page, with no script and nothing to fetch. All text in it is escaped."""

from functools import cache
from importlib.resources import files

from jinja2 import Environment, StrictUndefined, Template

from batchmill.jobs.evaluation.reports import runs, statistics, wording
from batchmill.jobs.evaluation.reports.report import VERDICTS, RunReport
from batchmill.jobs.evaluation.views import chart


def render_page(report: RunReport, folder: str = "") -> str:
    """`folder` is the URL of the run's files, if they do not lie beside the page."""
    results = {(result.task, result.model): result for result in report.results}
    metrics = {result.task: list(result.scores) for result in report.results}
    charts = (chart.chart(report, task, metric) for task in metrics for metric in metrics[task])
    return _template().render(
        report=report,
        folder=folder,
        results=results,
        metrics=metrics,
        charts=list(filter(None, charts)),
        comparisons=sorted(report.comparisons, key=lambda entry: -VERDICTS.index(entry.verdict)),
    )


@cache
def _template() -> Template:
    folder = files(__package__)
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals |= {
        "style": folder.joinpath("page.css").read_text("utf-8"),
        "words": wording,
        "frame": chart,
        "outcomes_name": runs.outcomes_name,
        "is_loss": statistics.is_loss,
    }
    return environment.from_string(folder.joinpath("page.html").read_text("utf-8"))
