"""Scorers that generate nothing: they read the log-probabilities of given text."""

import math
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Annotated, Any, Literal

from pydantic import Field

from batchmill.jobs.evaluation.suites import generation, tasks
from batchmill.jobs.evaluation.suites.tasks import Judgement, Measure, Mistake, Question, Text
from batchmill.jobs.requests.errors import shown

_SCORE_ONLY = {"max_tokens": 0, "echo": True, "logprobs": 0}


class MultipleChoice(tasks.FewShotTask):
    METRICS = ("accuracy", "accuracy_normalized")

    scorer: Literal["multiple_choice"]
    choices: Text | Annotated[list[Text], Field(min_length=2)] = "{{ choices }}"
    answer_is: Literal["text", "index", "letter"] = "text"

    def templates(self) -> dict[str, str]:
        if isinstance(self.choices, str):
            return super().templates() | {"choices": self.choices}
        return super().templates() | {f"choices[{n}]": text for n, text in enumerate(self.choices)}

    def question(self, filled: Mapping[str, str]) -> Question:
        if isinstance(self.choices, str):
            cells = generation.listed(filled["choices"])
        else:
            cells = [filled[f"choices[{n}]"] for n in range(len(self.choices))]
        cells = [cell.strip() for cell in cells]
        choices = list(dict.fromkeys(filter(None, cells)))  # a short row leaves columns empty
        if len(choices) < 2:
            raise Mistake("choices", 'it must give two or more texts, as in ["yes", "no"]')
        return Question(filled["prompt"], self._right_one(filled["answer"].strip(), cells), choices)

    def request(self, examples: Sequence[Question], question: Question) -> dict[str, Any]:
        prompt = self.full_prompt(examples, question)
        prompts = ["".join(tasks.continued(prompt, text)) for text in question.choices]
        return _SCORE_ONLY | {"prompt": prompts}

    def judge(self, question: Question, choices: Sequence[tasks.CompletionChoice]) -> Judgement:
        likelihoods = {
            text: _ending_logprob(choice, len(tasks.continued(question.prompt, text)[1]))
            for text, choice in zip(question.choices, choices, strict=True)
        }
        raw = max(likelihoods, key=lambda text: likelihoods[text])
        normalized = max(likelihoods, key=lambda text: likelihoods[text] / len(text))
        return Judgement(
            raw if raw == normalized else f"{raw} (normalized: {normalized})",
            [Measure(raw == question.answer), Measure(normalized == question.answer)],
        )

    def _right_one(self, answer: str, cells: list[str]) -> str:
        by_name = {
            "text": dict(zip(cells, cells, strict=True)),
            "index": {f"{n}{end}": cell for n, cell in enumerate(cells) for end in ("", ".0")},
            "letter": dict(zip(ascii_uppercase, cells, strict=False)),
        }[self.answer_is]
        if right := by_name.get(answer.upper() if self.answer_is == "letter" else answer):
            return right
        raise Mistake(
            "answer",
            f"{shown(answer)} is not the {self.answer_is} of one of the choices; 'answer_is' may "
            "be 'text', 'index' (from 0) or 'letter'",
        )


class Perplexity(tasks.Task):
    METRICS = ("perplexity", "bits_per_byte")

    scorer: Literal["perplexity"]
    prompt: Text = "{{ text }}"

    def request(self, examples: Sequence[Question], question: Question) -> dict[str, Any]:
        return _SCORE_ONLY | {"prompt": question.prompt}

    def judge(self, question: Question, choices: Sequence[tasks.CompletionChoice]) -> Judgement:
        scores = choices[0]["logprobs"]
        logprobs = scores["token_logprobs"][1:]  # nothing predicts the first token
        nats = -math.fsum(logprobs)
        scored_bytes = len(question.prompt[scores["text_offset"][1] :].encode()) if logprobs else 0
        return Judgement(
            f"{nats:.3f} nats over {len(logprobs)} tokens",
            [Measure(nats, len(logprobs)), Measure(nats / math.log(2), scored_bytes)],
        )


def _ending_logprob(choice: tasks.CompletionChoice, length: int) -> float:
    """The summed log-probability of the tokens that overlap the last `length` characters."""
    scores, size = choice["logprobs"], len(choice["text"])
    starts = scores["text_offset"]
    spans = zip(scores["token_logprobs"], starts, [*starts[1:], size], strict=True)
    boundary = size - length
    return math.fsum(logp or 0 for logp, start, end in spans if start >= boundary or end > boundary)
