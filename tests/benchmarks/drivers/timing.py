"""What the drivers share. Each runs in its rival's own environment, and imports nothing of ours."""

import argparse
import json
import os
import time
from pathlib import Path

CORES = sorted(os.sched_getaffinity(0))
_WARM_UP = [{"prompt": list(range(10, 18)), "max_tokens": 4}]


def argument_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model")
    parser.add_argument("--requests", type=read_requests, required=True, help="a JSON file")
    return parser


def read_requests(path):
    """Sorted by prompt, which is the best order for a prefix cache."""
    return sorted(json.loads(Path(path).read_text()), key=lambda request: request["prompt"])


def time_generation(generate, requests, afterwards=dict):
    """Prints the figures. `generate(requests)` returns the number of tokens that it produced, and
    `afterwards()` any further figures."""
    generate(_WARM_UP)
    began = time.perf_counter()
    output_tokens = generate(requests)
    seconds = round(time.perf_counter() - began, 2)
    figures = {"seconds": seconds, "output_tokens": output_tokens, **afterwards()}
    print(json.dumps(figures), flush=True)
