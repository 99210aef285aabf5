"""/v1/completions."""

from datetime import date
from functools import partial
from typing import Any

from batchmill.jobs.endpoints.completions import CompletionRequest
from batchmill.worker.engine.logprobs import TokenLogprobs
from batchmill.worker.frontend.endpoints.base import Draft, Prepared
from batchmill.worker.frontend.endpoints.generation import GenerationHandler, Output
from batchmill.worker.frontend.processing.logprobs import text_offsets


class CompletionHandler(GenerationHandler[CompletionRequest]):
    url = CompletionRequest.url
    object_name = "text_completion"

    def draft(self, request: CompletionRequest, seed: int, today: date, job: str) -> Draft:
        if request.labels:
            return self._draft_labels(request, request.prompts[0], job)
        widths = [request.prompt_logprobs, request.logprobs if request.echo else None]
        prompt_logprobs = max((width for width in widths if width is not None), default=None)
        finish = partial(
            self._prepare_choices,
            request,
            seed=seed,
            job=job,
            default_max_tokens=16,  # as OpenAI's
            logprobs=request.logprobs,
            prompt_logprobs=prompt_logprobs,
            returns_prompts=request.echo or request.return_token_ids,
        )
        return self._draft(request, request.prompts, prompt_logprobs, finish)

    def tells_dates_apart(self, request: CompletionRequest, one: date, other: date) -> bool:
        return False

    def _choice(self, prepared: Prepared[CompletionRequest], output: Output) -> dict[str, Any]:
        request, prompt, completion = prepared.request, output.prompt, output.completion
        echo = prompt.text if request.echo else ""
        if echo is None:
            echo = self._tokenizer.decode(prompt.tokens, skip_special_tokens=False)
        text = echo + output.text

        logprobs = None
        if request.logprobs is not None:
            tokens, scores = completion.tokens, completion.logprobs or TokenLogprobs()
            offsets = [min(len(echo) + at, len(text)) for at in text_offsets(output.pieces)[:-1]]
            if request.echo:
                tokens = prompt.tokens + tokens
                of_prompt = completion.prompt_logprobs or TokenLogprobs()
                if request.prompt_logprobs is not None:  # it may have asked for more alternatives
                    of_prompt = of_prompt.narrowed(request.logprobs)
                scores = of_prompt + scores
                offsets = self._echo_offsets(prompt.tokens, len(echo)) + offsets
            logprobs = self._logprobs.for_completion(tokens, scores, offsets)

        choice: dict[str, Any]
        choice = {"text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}
        if request.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._logprobs.for_prompt(
                prompt.tokens, completion.prompt_logprobs, request.prompt_logprobs
            )
        return choice | ({"prompt_token_ids": prompt.tokens} if request.return_token_ids else {})

    def _label_choice(self, label: str) -> dict[str, Any]:
        return {"text": label}

    def _echo_offsets(self, tokens: list[int], length: int) -> list[int]:
        """Offsets count back from the end, since a tokenizer may prepend a BOS and a space."""
        offsets = text_offsets(list(self._tokenizer.token_bytes.take(tokens)))
        added = offsets.pop() - length
        return [0, *[max(at - added, 0) for at in offsets[1:]]] if added else offsets
