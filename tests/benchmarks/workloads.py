"""The workloads: seeded OpenAI batch files, generated at run time."""

import json
import random
from dataclasses import dataclass, replace
from typing import Literal

from cache import DENSE_MODEL, HYBRID_MODEL, model_folder

from testkit.word_problems import word_problems

MIXTURE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_OPTIONS = 4  # of a scored question


@dataclass(frozen=True)
class Workload:
    name: str
    task: Literal["chat", "complete", "score", "summarize"]
    questions: int
    model: str = DENSE_MODEL
    output_tokens: tuple[int, int] = (32, 224)  # each request's length is drawn from this range
    shots: int = 0  # worked examples before each question, or in each document
    shot_steps: tuple[int, int] = (5, 6)  # the operations in an example, which set its length
    prefixes: int = 1  # different sets of examples, which the questions take in turn

    def scaled(self, factor):
        return replace(self, questions=max(1, round(self.questions * factor)))

    def lines(self):
        """Decoding is greedy and ignores the end token, so every engine does the same work."""
        lengths, lines = random.Random(0), []
        fixed = {"model": self.model, "temperature": 0, "ignore_eos": True}
        for number, body in enumerate(self._bodies()):
            body |= {**fixed, "max_tokens": lengths.randint(*self.output_tokens)}
            custom_id = f"{self.name}-{number}"
            url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
            lines.append({"custom_id": custom_id, "method": "POST", "url": url, "body": body})
        return lines

    def requests(self):
        """The lines as the rivals take them: `prompt` as token ids, and `max_tokens`."""
        from transformers import AutoTokenizer

        tokenizer, requests = AutoTokenizer.from_pretrained(model_folder(self.model)), []
        for body in (line["body"] for line in self.lines()):
            if "messages" in body:
                options = {"add_generation_prompt": True, "return_dict": True}
                encoded = tokenizer.apply_chat_template(body["messages"], **options)
            else:
                encoded = tokenizer(body["prompt"])
            requests.append({"prompt": encoded["input_ids"], "max_tokens": body["max_tokens"]})
        return requests

    def _bodies(self):
        prefixes = [self._prefix(number) for number in range(self.prefixes)]
        for number, problem in enumerate(word_problems(self.questions)):
            prefix, question = prefixes[number % self.prefixes], problem["question"]
            prompt = f"{prefix}Question: {question}\nAnswer:"
            if self.task == "chat":
                yield {"messages": [{"role": "user", "content": prefix + question}]}
            elif self.task == "summarize":
                document = f"{self._prefix(number)}List the final answers."
                yield {"messages": [{"role": "user", "content": document}]}
            elif self.task == "complete":
                yield {"prompt": prompt}
            else:
                result = int(problem["answer"].split()[-1])
                for option in range(result, result + 7 * _OPTIONS, 7):
                    yield {"prompt": f"{prompt} {option}", "echo": True, "logprobs": 1}

    def _prefix(self, number):
        examples = word_problems(self.shots, f"prefix {number}", self.shot_steps)
        return "".join(f"Question: {e['question']}\nAnswer: {e['answer']}\n\n" for e in examples)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("chat", "chat", 128),
        Workload("fewshot", "complete", 128, shots=8, prefixes=4),
        Workload("score", "score", 32, output_tokens=(1, 1), shots=5, shot_steps=(3, 3)),
        Workload("moe", "chat", 64, MIXTURE_MODEL),
        Workload("long", "chat", 32, output_tokens=(512, 1536)),
        Workload("documents", "summarize", 12, LARGE_MODEL, (16, 48), shots=5, shot_steps=(4, 6)),
        Workload("large", "chat", 48, LARGE_MODEL),
        Workload("hybrid", "chat", 64, HYBRID_MODEL, output_tokens=(16, 112)),
        Workload("hybrid-score", "score", 32, HYBRID_MODEL, (1, 1), shots=5, shot_steps=(3, 3)),
    )
}


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
