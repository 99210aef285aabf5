"""Time a rival's embedding of texts, with tokenizing and pooling but no files read or written."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from timing import CORES

BATCH_SIZES = (1, 4, 8, 32)
TRIAL_TEXTS = 500  # each setting is tried on so many, and the quickest is timed on all


def sentence_transformers(arguments):
    from sentence_transformers import SentenceTransformer

    for dtype in arguments.dtypes:
        model = SentenceTransformer(arguments.model, device="cpu", model_kwargs={"dtype": dtype})
        for size in BATCH_SIZES[2:]:
            yield f"{dtype}, batches of {size}", partial(model.encode, batch_size=size)


def onnx_runtime(arguments):
    """Its cores share each batch, or each takes batches of its own."""
    import onnxruntime
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{arguments.model}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.enable_truncation(arguments.max_length)

    def embed(session, streams, size, texts):
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(row) for row in ids])

        def run(batch):
            lengths = np.array([len(ids[index]) for index in batch], np.int32)
            mask = np.arange(lengths[-1]) < lengths[:, None]
            tokens = np.zeros(mask.shape, np.int32)
            tokens[mask] = np.concatenate([ids[index] for index in batch])
            inputs = {"tokens": tokens, "types": np.zeros_like(tokens), "lengths": lengths}
            (hidden,) = session.run(None, inputs)
            return (mask[:, None].astype(np.float32) @ hidden)[:, 0]

        with ThreadPoolExecutor(streams) as pool:
            sums = np.concatenate(list(pool.map(run, np.split(order, range(size, len(ids), size)))))
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True))[order.argsort()]

    for graph, streams in product(sorted(arguments.graphs.glob("*.onnx")), {1, len(CORES)}):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(CORES) // streams
        session = onnxruntime.InferenceSession(graph, options)
        for size in BATCH_SIZES:
            setting = f"{graph.stem}, batches of {size}, {streams} at a time"
            yield setting, partial(embed, session, streams, size)


def timed(embed, texts):
    embed(texts[:8])
    began = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - began, vectors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--texts", type=Path, required=True, help="a JSON list")
    parser.add_argument("--vectors", type=Path, required=True, help="the .npy file to write")
    parser.add_argument("--dtypes", nargs="+", help="for sentence-transformers")
    parser.add_argument("--graphs", type=Path, help="for ONNX Runtime: a folder of them")
    parser.add_argument("--max-length", type=int)
    arguments = parser.parse_args()
    texts = json.loads(arguments.texts.read_text())
    settings = dict((onnx_runtime if arguments.graphs else sentence_transformers)(arguments))
    # Each text recurs, so that batches have as little padding as those of the whole input.
    trial = texts[: TRIAL_TEXTS // 16] * 16
    best = min(settings, key=lambda setting: timed(settings[setting], trial)[0])
    seconds, vectors = timed(settings[best], texts)
    np.save(arguments.vectors, vectors)
    print(json.dumps({"seconds": round(seconds, 2), "setting": best}))


if __name__ == "__main__":
    main()
