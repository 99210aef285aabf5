"""Local tasks for lm-evaluation-harness, made from problems like those of `word_problems`."""

import json
import random
from pathlib import Path

TOLERANCE = 0.002
OFFLINE = {"HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_QUESTION = "Question: {{question}}\nAnswer:"
_ACCURACY = [{"metric": "acc"}, {"metric": "acc_norm"}]
_TASKS = {
    "local_choice": {
        "output_type": "multiple_choice",
        "doc_to_text": _QUESTION,
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": _ACCURACY,
    },
    "local_letter": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}{% for it in choices %}\n{{'ABCD'[loop.index0]}}. {{it}}"
        "{% endfor %}\nAnswer:",
        "doc_to_choice": list("ABCD"),
        "doc_to_target": "label",
        "metric_list": _ACCURACY,
    },
    "local_rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}}\n{{answer}}",
        "num_fewshot": 0,
        "metric_list": [{"metric": "byte_perplexity"}],
    },
    "local_generate": {
        "output_type": "generate_until",
        "doc_to_text": _QUESTION,
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["Question:", "\n\n", "the"], "max_gen_toks": 24},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder, questions, examples):
    """For `--include_path`. Each item is shown the first examples, as in MMLU."""
    folder.mkdir(exist_ok=True)
    files = {}
    for split, problems in (("test", questions), ("train", examples)):
        files[split] = str(folder / f"{split}.jsonl")
        Path(files[split]).write_text(
            "".join(json.dumps(_with_options(it)) + "\n" for it in problems)
        )
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
    }
    for name, task in _TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    return folder


def load_both(pretrained, **arguments):
    from lm_eval.models.huggingface import HFLM

    from batchmill.worker.harness.model import BatchmillLM

    arguments |= {"pretrained": pretrained, "dtype": "float32", "device": "cpu"}
    return BatchmillLM(**arguments), HFLM(**arguments)


def evaluate(lm, folder, names=tuple(_TASKS), shots=2, **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(folder), include_defaults=False)
    found = simple_evaluate(
        lm, tasks=list(names), num_fewshot=shots, task_manager=manager, bootstrap_iters=0, **options
    )
    return {name: responses(found["samples"][name]) for name in names}


def largest_difference(ours, theirs):
    """Of the log-likelihoods. Whatever else was returned must be equal."""
    differences = [0]
    for name in ours:
        assert ours[name]
        for mine, other in zip(ours[name], theirs[name], strict=True):
            if name == "local_generate":
                assert mine == other
            elif name == "local_rolling":
                differences.append(abs(mine - other))
            else:
                assert str(mine[1]) == str(other[1])
                differences.append(abs(float(mine[0]) - other[0]))
    return max(differences)


def responses(samples):
    """What the model returned for each request of a task, in the order of its documents."""
    ordered = sorted(samples, key=lambda sample: sample["doc_id"])
    return [repeats[0] for sample in ordered for repeats in sample["resps"]]


def logged_responses(folder, task):
    """The same, from the `--output_path` of a run with `--log_samples`."""
    (path,) = Path(folder).rglob(f"samples_{task}_*.jsonl")
    return responses(map(json.loads, path.read_text().splitlines()))


def _with_options(problem):
    right = int(problem["answer"].rpartition("####")[2].replace(",", ""))
    numbers = [right, right + 1, 2 * abs(right) + 3, right - 10]
    random.Random(problem["question"]).shuffle(numbers)
    choices = [f"The answer is {number}." for number in numbers]
    return problem | {"choices": choices, "label": numbers.index(right)}
