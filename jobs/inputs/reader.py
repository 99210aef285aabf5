"""An input, which is one file or many, as the lines of a job."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

from batchmill.jobs.cell_counts import CellCounts
from batchmill.jobs.inputs import decoding, detection
from batchmill.jobs.inputs.defaults import check_beside_labels
from batchmill.jobs.inputs.items import ArrowRow, Cells, InputError, Unparsed
from batchmill.jobs.inputs.lines import BadLine, GoodLine, LineChecker, as_custom_id
from batchmill.jobs.inputs.partitions import partitions_of
from batchmill.jobs.options import JobOptions
from batchmill.jobs.requests.errors import InvalidRequest, printable
from batchmill.jobs.streams import Readable, chunks_of

if TYPE_CHECKING:
    from batchmill.jobs.inputs.templates import RowTemplate

KeepRow = Callable[[int, ArrowRow | dict[str, Any]], None]  # takes a line's number and its row


class InputFile(NamedTuple):
    name: str
    open: Callable[[], Readable]
    is_decoded: bool = False  # its bytes have been through `utf8_chunks` already


def is_input_name(name: str) -> bool:
    """Whether a file in a folder or under a prefix is data, and not a marker that a tool left."""
    base = name.rpartition("/")[2]
    return bool(base) and not base.startswith((".", "_")) and not base.endswith("$folder$")


def read_lines(
    files: Sequence[InputFile],
    options: JobOptions,
    counts: CellCounts | None = None,
    keep_row: KeepRow | None = None,
) -> Iterator[GoodLine | BadLine]:
    """Yield a line for each item of each file, in order. Raises InputError, perhaps part way.

    `keep_row` gets each row of a table just before its line is yielded.
    """
    if options.labels:
        check_beside_labels(options.set, options.labels)
    checker = LineChecker(options.model, options.body_defaults, options.embed)
    template, stated = template_for(options, counts), options.input_format
    columns = template.columns if template else None
    whole_rows = template is not None and template.reads_whole_row
    partitions = partitions_of(printable(file.name) for file in files)
    ordinal = 0
    for file in files:
        name = printable(file.name)
        try:
            with closing(file.open()) as stream:
                # A few rows of a Parquet file are read in place; all its rows, from a copy.
                in_place = decoding.seekable_parquet(stream) if options.limit else None
                chunks = chunks_of(stream) if file.is_decoded else decoding.utf8_chunks(stream)
                items, are_lines = detection.read_items(
                    chunks,
                    name,
                    columns,
                    stated,
                    whole_rows=whole_rows,
                    partitions=partitions[name],
                    in_place=in_place,
                )
                keeps_numbers = are_lines and not template and len(files) == 1
                for item in items:
                    ordinal += 1
                    if keep_row and isinstance(item.value, Cells | Unparsed):
                        keep_row(ordinal, item.value.original)
                    elif keep_row and template:
                        keep_row(ordinal, item.value if isinstance(item.value, dict) else {})
                    row, value, problem = template.apply(item) if template else item
                    line = row if keeps_numbers else ordinal
                    source = None if keeps_numbers else {"file": name, "row": row}
                    if problem:
                        yield BadLine.of(problem, line, source, _readable_id(value, line))
                    else:
                        yield checker.check(value, line, source)
                    if ordinal == options.limit:
                        return
        except InputError as error:
            as_format = f" as {stated.upper()}" if stated else ""
            raise InputError(f"Cannot read {name}{as_format}: {error}") from None


def template_for(options: JobOptions, counts: CellCounts | None = None) -> "RowTemplate | None":
    if options.template is None:
        if options.id_column is not None:
            raise InputError("--id-column needs --template; a request's id is its 'custom_id'.")
        return None
    from batchmill.jobs.inputs.templates import RowTemplate  # jinja2 is slow to import

    opening, query = options.set.get("messages"), options.set.get("query")
    if query is not None and (opening or options.labels or options.answer_schema or options.embed):
        raise InputError(
            "--set query has a reranker score each row, so it cannot be combined with --labels, "
            "--schema, --embed or --set messages."
        )
    return RowTemplate(
        options.template,
        options.id_column,
        opening,
        embeds=options.embed,
        query=query,
        counts=counts,
    )


def _readable_id(value: Any, line: int) -> str | None:
    if not isinstance(value, dict):
        return None
    try:
        custom_id = as_custom_id(value.get("custom_id"), line)
    except InvalidRequest:
        return None
    return custom_id if printable(custom_id) == custom_id else None
