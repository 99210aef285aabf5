"""Few-shot multiple choice in lm-evaluation-harness: the model type `batchmill` against `hf`.

Both run in float32 on the same two cores. What is timed is the harness's whole evaluation of a
model that is loaded: building the prompts, tokenizing, scoring and the metrics.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import machine
from processes import say

from testkit import harness_tasks
from testkit.needs import SMALL_MODEL
from testkit.word_problems import word_problems


def measure(lm, tasks, shots):
    say(f"Running {type(lm).__name__}")
    harness_tasks.evaluate(lm, tasks, ["local_choice"], shots=0, limit=1)  # to warm up
    start = time.perf_counter()
    answers = harness_tasks.evaluate(lm, tasks, ["local_choice"], shots)
    return time.perf_counter() - start, answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--questions", type=int, default=10, help="each has four options")
    parser.add_argument("--shots", type=int, default=5)
    options = parser.parse_args()
    if (load := os.getloadavg()[0]) > 1:
        say(f"Warning: the machine is not idle (load {load:.1f}).")
    machine.confine()
    os.environ.update(harness_tasks.OFFLINE)

    questions = word_problems(options.questions)
    examples = word_problems(max(options.shots, 1), seed=1)
    with tempfile.TemporaryDirectory() as folder:
        tasks = harness_tasks.write_tasks(Path(folder), questions, examples)
        (our_seconds, ours), (their_seconds, theirs) = (
            measure(lm, tasks, options.shots)
            for lm in harness_tasks.load_both(options.model, batch_size=4)
        )

    difference, ratio = harness_tasks.largest_difference(ours, theirs), their_seconds / our_seconds
    print(f"{options.model}, {options.questions} questions, {options.shots} shots")
    print(machine.hardware()["cpu"], end="\n\n")
    print("| `hf` | `batchmill` | speed-up | largest difference |\n|---|---|---|---|")
    print(f"| {their_seconds:.1f} s | {our_seconds:.1f} s | {ratio:.1f}x | {difference:.1g} |")
    if difference > harness_tasks.TOLERANCE:
        sys.exit(f"The log-likelihoods differ by more than {harness_tasks.TOLERANCE}.")


if __name__ == "__main__":
    main()
