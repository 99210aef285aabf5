import bz2
import gzip
import io
import json
import tracemalloc
import zipfile
from itertools import chain, repeat

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchmill.jobs.inputs import GoodLine, InputError, InputFile, is_input_name, read_lines
from batchmill.jobs.inputs.items import MAX_LINE_BYTES, MAX_NESTING
from batchmill.jobs.inputs.json_items import array_items, pretty_items
from batchmill.jobs.options import JobOptions
from batchmill.jobs.streams import as_file
from testkit.reading import gist, read

REQUESTS = [
    {"custom_id": "a", "prompt": "naïve 😀 \u2028 \x85 text"},
    {"custom_id": "b", "messages": [{"role": "user", "content": 'a "}], {\\'}]},
    {"custom_id": "c", "prompt": [1, 2, 3]},
]
ROWS = [json.dumps(request, ensure_ascii=False) for request in REQUESTS]
CLEAN = "".join(row + "\n" for row in ROWS)
EXPECTED = [
    (r["custom_id"], {k: v for k, v in r.items() if k != "custom_id"} | {"model": "m"})
    for r in REQUESTS
]


def printed(indent=2):
    return [json.dumps(request, indent=indent) + "\n" for request in REQUESTS]


FORMS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "joined files with boms": b"".join(f"{row}\n".encode("utf-8-sig") for row in ROWS),
    **{name: CLEAN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "indented": CLEAN.replace('{"custom_id', '  {"custom_id'),
    "gzip": gzip.compress(CLEAN.encode()),
    "joined gzips": b"".join(gzip.compress(f"{row}\n".encode()) for row in ROWS),
    "gzipped utf-16 array": gzip.compress(json.dumps(REQUESTS).encode("utf-16")),
    "lines with commas": ",\n".join(ROWS),
    "array": json.dumps(REQUESTS),
    "array, one to a line": "[\n" + ",\n".join(ROWS) + "\n]\n",
    "array, brackets on its lines": "[" + ",\n".join(ROWS) + "]",
    "array, pretty": json.dumps(REQUESTS, indent=4).replace("\n", "\r\n"),
    "pretty": "".join(printed()),
    "pretty with commas": ",".join(printed("\t")),
    "pretty with no indent": "".join(printed(0)),
    "pretty, then lines": printed()[0] + "\n".join(ROWS[1:]),
}


@pytest.mark.parametrize("step", [1, 1 << 30])
@pytest.mark.parametrize("form", FORMS)
def test_however_it_is_saved_a_file_gives_the_clean_result(form, step):
    lines = read(FORMS[form], step=step)
    assert gist(lines) == EXPECTED
    assert [line.line for line in lines] == [1, 2, 3]


def test_blank_lines_get_no_record_but_keep_their_numbers():
    lines = read('\n{"prompt": "a"}\n \t\r\n\n{"prompt": "b"}\n\n')
    assert [line[:3] for line in lines] == [(2, None, "line-2"), (5, None, "line-5")]


@pytest.mark.parametrize("place", [0, 1, 3])
@pytest.mark.parametrize(
    "broken",
    ['{"prompt": "a', '{"a": {"b":', "{", "[", "[1, 2]", '[{"a": 1}]', '[{"a":', "}", "oops", "\0"],
)
def test_a_broken_line_never_swallows_the_next(broken, place):
    results = gist(read("\n".join([*ROWS[:place], broken, *ROWS[place:]])))
    assert results.pop(place) in [(None, "invalid_json"), (None, "invalid_request")]
    assert results == EXPECTED


@pytest.mark.parametrize("tail", ["}", ",", " // a note", ' {"prompt": "b"}', '"'])
def test_text_after_the_first_request_fails_that_line_alone(tail):
    lines = read(f'{{"prompt": "a"}}{tail}\n\n{CLEAN}{{"prompt": "cut\n')
    assert gist(lines) == [(None, "invalid_json"), *EXPECTED, (None, "invalid_json")]
    assert [line.line for line in lines] == [1, 3, 4, 5, 6]


@pytest.mark.parametrize("damage", [("}\n", "\n"), ('",', ","), (":", "")])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_broken_pretty_object_fails_alone(damage, place):
    objects = printed()
    objects[place] = objects[place].replace(*damage, 1)
    expected = [*EXPECTED[:place], (None, "invalid_json"), *EXPECTED[place + 1 :]]
    assert gist(read("".join(objects))) == expected


def test_a_wrong_item_of_an_array_fails_alone():
    lines = read(f'[{ROWS[0]}, null, {{"a" 1}}, "x, y", {ROWS[1]}]', name="in.json")
    wrong = [(None, "invalid_request"), (None, "invalid_json"), (None, "invalid_request")]
    assert gist(lines) == [EXPECTED[0], *wrong, EXPECTED[1]]
    assert lines[4].source == {"file": "in.json", "row": 5}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"custom_id": "x", "prompt": "café"}'.encode("cp1252"), "not UTF-8"),
        (b'{"custom_id": "x", "prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"custom_id": "x", "prompt": "a\tb"}', "control character"),
    ],
)
def test_a_line_that_is_nearly_json_keeps_its_id(line, words):
    bad, *rest = read(line + b"\n" + CLEAN.encode())
    assert (bad.custom_id, bad.code, gist(rest)) == ("x", "invalid_json", EXPECTED)
    assert words in bad.message


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("input.jsonl", CLEAN)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (gzip.compress(CLEAN.encode())[:-12], "gzip data is damaged or cut short"),
        (CLEAN.encode("utf-16")[:-1], "UTF-16"),
        (zipped(), "zip archive"),
        (bz2.compress(CLEAN.encode()), "bzip2"),
        (json.dumps(REQUESTS)[:-1], "cut short after item 3"),
        (json.dumps(REQUESTS)[:-3], "item 3 is never closed"),
        (json.dumps(REQUESTS, indent=1) * 2, "more text follows"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(data, words):
    with pytest.raises(InputError, match=f"Cannot read input: .*{words}"):
        read(data)


@pytest.mark.parametrize("layout", ["{}\n{}\n{}", "[{},{},{}]"])
def test_the_limits_fail_one_line_alone(layout):
    def middle(text):
        first, line, last = read(layout.format(ROWS[0], text, ROWS[2]))
        assert gist([first, last]) == [EXPECTED[0], EXPECTED[2]]
        return getattr(line, "code", "good")

    def of_size(size):
        return '{"prompt": "' + "a" * (size - 14) + '"}'

    def of_depth(depth):
        return '{"prompt": "a", "metadata": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert middle(of_size(MAX_LINE_BYTES)) == middle(of_depth(MAX_NESTING)) == "good"
    assert middle(of_size(MAX_LINE_BYTES + 1)) == "line_too_large"
    assert middle(of_depth(MAX_NESTING + 1)) == middle(of_depth(50_000)) == "invalid_json"


@pytest.mark.parametrize(("start", "end"), [(b"", b"\n%b"), (b"[", b",%b]")])
def test_a_huge_line_is_never_held_whole(start, end):
    filler = repeat(b"a" * (1 << 20), 80)
    chunks = chain([start + b'{"prompt": "'], filler, [b'"}' + end % ROWS[0].encode()])
    tracemalloc.start()
    lines = list(read_lines([InputFile("huge", lambda: as_file(chunks))], JobOptions(model="m")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert gist(lines) == [(None, "line_too_large"), EXPECTED[0]]
    assert peak < 5 * MAX_LINE_BYTES


def test_several_files_are_numbered_through_and_name_their_rows():
    contents = {"a.jsonl": b'\n{"prompt": "a"}', "b": b"", "c.gz": gzip.compress(b'[{"x": 1}]')}
    files = [InputFile(name, lambda d=data: io.BytesIO(d)) for name, data in contents.items()]
    assert [line[:3] for line in read_lines(files, JobOptions(model="m"))] == [
        (1, {"file": "a.jsonl", "row": 2}, "line-1"),
        (2, {"file": "c.gz", "row": 1}, "line-2"),
    ]


def test_markers_are_not_inputs():
    names = ["a/part-0", "a/", "a/_SUCCESS", "a/.part-0.crc", "a_$folder$", ".DS_Store"]
    assert list(filter(is_input_name, names)) == ["a/part-0"]


VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | st.text('"\\{}[],\n é', max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('"{a', max_size=2), inner),
    max_leaves=6,
)


@given(st.lists(VALUES, max_size=4), st.integers(1, 9), st.sampled_from([None, 0, 2]))
def test_items_are_found_wherever_the_chunks_end(values, step, indent):
    def chunks(text):
        return (text.encode()[at : at + step] for at in range(0, len(text.encode()), step))

    array = json.dumps(values, indent=indent, ensure_ascii=False)
    assert [item.value for item in array_items(chunks(array))] == values
    objects = "\n".join(json.dumps({"v": value}, indent=indent) for value in values)
    assert [item.value["v"] for item in pretty_items(chunks(objects), indent == 2)] == values


FRAGMENTS = st.one_of(
    st.binary(max_size=6),
    st.sampled_from([row.encode() for row in ROWS]),
    st.sampled_from([b"\n", b"\n", b"\r\n", b" ", b"{", b"}", b"[", b"]", b",", b'"', b"\\"]),
    st.sampled_from([b'{"prompt":', b'"\\ud800"', b"\x1f\x8b", b"1e999", b"null"]),
)


@settings(max_examples=500)
@given(st.lists(FRAGMENTS, max_size=12).map(b"".join))
def test_any_bytes_give_one_record_for_each_line_or_one_refusal(data):
    try:
        lines = read(data)
    except InputError as refusal:
        assert str(refusal).startswith("Cannot read input: ")
        return
    for line in lines:
        orjson.dumps(line[:5] if isinstance(line, GoodLine) else line[:])  # valid UTF-8 throughout
    numbers = [line.line for line in lines]
    rows = data.split(b"\n")
    if lines and lines[0].source:  # an array, or pretty-printed objects
        assert data.lstrip()[:1] in b"[{"
        assert numbers == list(range(1, len(lines) + 1))
    elif not (b"\0" in data[:8] or data[:2] in (b"\xff\xfe", b"\xfe\xff")):  # not UTF-16
        filled = [number for number, row in enumerate(rows, 1) if row.strip()]
        assert numbers == filled or b"".join(data.split()) == b"[]"
