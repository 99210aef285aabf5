"""Time the embedding of texts of mixed lengths, beside sentence-transformers and ONNX Runtime."""

import json
import random
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean

import machine
import numpy as np
import pyarrow
import pyarrow.parquet
import rival_setup
from cache import model_folder
from ours import BATCHMILL
from processes import execute, say
from report import Report, add_choices, argument_parser

DRIVER = Path(__file__).parent / "drivers" / "run_embeddings.py"
# Each model's longest input, and how many texts it gets.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": (256, 10_000),
    "intfloat/e5-small-v2": (512, 5_000),
}
MEDIAN_WORDS, SPREAD = 50, 0.9


def mixed_texts(count):
    """Distinct passages of Python's reference manual, with a log-normal number of words."""
    words = [word for topic in topics.values() for word in topic.split() if word[0].isalnum()]
    draws, texts = random.Random(0), {}
    while len(texts) < count:
        length = min(max(round(MEDIAN_WORDS * draws.lognormvariate(0, SPREAD)), 2), 400)
        first = draws.randrange(len(words) - length)
        texts[" ".join(words[first : first + length])] = None
    return list(texts)


def time_ours(model, texts, work):
    """The whole command counts, from Parquet to Parquet, less the wait for the model to load."""
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), work / "texts.parquet")
    with tempfile.TemporaryDirectory(dir=work) as out:
        finished = execute(
            *(BATCHMILL, "run", work / "texts.parquet", "--out", out, "--format", "parquet"),
            *("--model", model, "--quantize", "int8", "--embed", "--template", "{{ text }}"),
            *("--set", "truncate_prompt_tokens=-1"),
        )
        manifest = json.loads(Path(out, "manifest.json").read_text())
        column = pyarrow.parquet.read_table(Path(out, "results.parquet"))["embedding"]
    figures = {
        "seconds": finished.seconds - manifest["timing"]["load_seconds"],
        "wall_seconds": finished.seconds,
        "tokens": manifest["usage"]["prompt_tokens"],
        "foreign_cores": finished.foreign_cores,
    }
    return figures, np.stack(column.to_numpy())


def time_rival(python, model, texts, work, *options):
    (work / "texts.json").write_text(json.dumps(texts))
    files = ("--texts", work / "texts.json", "--vectors", work / "vectors.npy")
    finished = execute(python, DRIVER, model, *files, *options)
    figures = json.loads(finished.stdout.splitlines()[-1])
    return figures | {"foreign_cores": finished.foreign_cores}, np.load(work / "vectors.npy")


def compare(report, model, scale, work):
    max_length, count = MODELS[model]
    texts, found = mixed_texts(round(count * scale)), {}
    graphs = ("--graphs", rival_setup.onnx_graphs(model), "--max-length", max_length)
    onnx = (rival_setup.onnx_programs() / "python", model_folder(model), texts, work, *graphs)
    library = (sys.executable, model, texts, work, "--dtypes")
    # A machine's speed drifts, so our runs stand on both sides of the closest rival's.
    runs = [
        ("sentence-transformers, float32", time_rival, (*library, "float32")),
        ("sentence-transformers, bfloat16", time_rival, (*library, "bfloat16")),
        ("Batchmill, int8", time_ours, (model, texts, work)),
        ("ONNX Runtime, int8", time_rival, onnx),
        ("Batchmill, int8", time_ours, (model, texts, work)),
    ]
    if "avx512_bf16" not in machine.hardware()["vector_flags"]:
        del runs[1]
    for number, (engine, measure, arguments) in enumerate(runs):
        say(f"running {engine}")
        figures, vectors = measure(*arguments)
        report.record(f"{model}/{number + 1}/{engine}", figures)
        found.setdefault(engine, []).append((figures, vectors))

    seconds = {engine: mean(f["seconds"] for f, _ in runs) for engine, runs in found.items()}
    exact = found["sentence-transformers, float32"][0][1]
    report.note(f"{model}: {len(texts):,} texts, {figures['tokens']:,} tokens")
    for engine, ((figures, vectors), *_) in found.items():
        cosines = (exact * vectors).sum(1) / np.linalg.norm(vectors, axis=1)
        report.add_row(
            {
                "model": model.split("/")[-1],
                "engine": engine,
                "its best setting": figures.get("setting", ""),
                "seconds": f"{seconds[engine]:.1f}",
                "over Batchmill's": f"{seconds[engine] / seconds['Batchmill, int8']:.2f}x",
                "cosine to float32: mean, least": f"{cosines.mean():.5f}, {cosines.min():.5f}",
            }
        )


def main():
    parser = argument_parser(__doc__, "embeddings")
    add_choices(parser, "--models", MODELS)
    parser.add_argument("--scale", type=float, default=1, help="the share of the texts to embed")
    arguments = parser.parse_args()
    with Report(arguments.report, arguments.scale) as report, tempfile.TemporaryDirectory() as work:
        for model in arguments.models:
            with report.attempt(model):
                compare(report, model, arguments.scale, Path(work))


if __name__ == "__main__":
    main()
