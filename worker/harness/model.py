"""The model type. It cuts, tokenizes and stops as the harness's `hf` does, so that scores agree."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from typing import Any, Self

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

from batchmill.jobs.endpoints.chat import ChatRequest
from batchmill.jobs.errors import UsageError
from batchmill.worker.engine.request import Completion, EngineRequest, RequestFailed, SamplingParams
from batchmill.worker.errors import ModelError
from batchmill.worker.fields import Fields
from batchmill.worker.frontend.processing.conversation import ChatRenderer
from batchmill.worker.harness.answers import AnswerReader
from batchmill.worker.harness.arguments import MODEL_DEFAULTS, GenerationArguments, ModelArguments
from batchmill.worker.harness.session import Session
from batchmill.worker.models.config import read_config
from batchmill.worker.tokenizing.tokenizer import load_tokenizer

_MAX_GENERATED = 256
_FORCING_BIAS = 1e9  # a bias that no other logit can outbid

Pair = tuple[tuple[str, str] | None, list[int], list[int]]  # its texts, context and continuation


class BatchmillLM(TemplateLM):  # type: ignore[misc]
    def __init__(self, pretrained: str | None = None, **others: Any) -> None:
        super().__init__()
        self._arguments = ModelArguments.check("--model_args", {"pretrained": pretrained, **others})
        self._session = Session(self._arguments)
        folder = self._session.folder
        config = read_config(folder)
        self._tokenizer = load_tokenizer(folder)
        self._encode = lru_cache(maxsize=64)(self._tokenizer.encode)  # options share a context
        self._chat_renderer = ChatRenderer(folder, self._tokenizer)
        self._end_ids = self._tokenizer.end_ids(config.eos_token_ids)
        defaults = Fields.read(folder / "generation_config.json").values
        self._defaults = {name: defaults[name] for name in MODEL_DEFAULTS if name in defaults}
        self.max_length = min(self._arguments.max_length or 2**31, config.context_length)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> Self:
        flags = dict(additional_config or {})
        if flags.get("device") == "cuda:0":  # the harness's default, even with no GPU
            flags["device"] = "auto"
        return cls(**flags | arg_dict)

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: dict[str, Any] | None = None
    ) -> Self:
        arguments = utils.simple_parse_args_string(arg_string)
        return cls.create_from_arg_obj(arguments, additional_config)

    def get_model_info(self) -> dict[str, Any]:
        return {"model_sha": self._session.revision, "engine": asdict(self._session.environment)}

    @property
    def eot_token_id(self) -> int:
        return self._named_id("eos_token", min(self._end_ids, default=0))

    @property
    def prefix_token_id(self) -> int:
        chosen = self._arguments.prefix_token_id
        return self._named_id("bos_token", self.eot_token_id) if chosen is None else chosen

    @property
    def tokenizer_name(self) -> str:
        return self._arguments.pretrained.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            start = self._tokenizer.decode([self.prefix_token_id], skip_special_tokens=False)
            is_wanted = self._arguments.add_bos_token is not False
            add_special_tokens = is_wanted and not string.startswith(start)
        return list(self._encode(string, add_special_tokens))

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        template = self._chat_renderer.templates.choose(tools=False)
        return template.source if template and chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        arguments = self._arguments
        variables = {"enable_thinking": arguments.enable_thinking, **arguments.chat_template_args}

        def render(messages: list[dict[str, str]]) -> str:
            fields = {
                "messages": messages,
                "continue_final_message": not add_generation_prompt,
                "chat_template_kwargs": variables,
            }
            return self._chat_renderer.render(ChatRequest.model_validate(fields), arguments.date)

        try:
            return render(chat_history)
        except RequestFailed:  # some templates refuse a system message
            return render([message for message in chat_history if message["role"] != "system"])

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        windows = [
            (index, utils.make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in utils.get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1
            )
        ]
        pairs: list[Pair] = [(None, context, rest) for _, (context, rest) in windows]
        scores = self._loglikelihood_tokens(pairs, disable_tqdm)
        totals = [0.0] * len(requests)
        for (index, _), (logprob, _) in zip(windows, scores, strict=True):
            totals[index] += logprob
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        repeats: Counter[str] = Counter()
        template = ""
        with suppress(ModelError):  # a task without a chat runs even if the template is broken
            template = self.chat_template(True) or ""
        reader = AnswerReader(self._tokenizer, template, self._arguments.think_end_token)
        engine_requests, stops = [], []
        for context, settings in (request.args for request in requests):
            repeats[context] += 1
            engine_request = self._engine_request(context, settings, repeats[context])
            stops.append(list(engine_request.stop_strings))
            engine_requests.append(reader.for_engine(engine_request, context))
        texts = [""] * len(requests)
        for index, completion in self._complete(engine_requests, "generate_until", disable_tqdm):
            texts[index] = reader.answer(engine_requests[index], completion.tokens, stops[index])
            self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
        return texts

    def _loglikelihood_tokens(
        self, requests: Sequence[Pair], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if any(len(continuation) > self.max_length for _, _, continuation in requests):
            raise UsageError(f"A continuation is longer than max_length, {self.max_length}.")
        # Scored and unscored prompts share no cache, so all of them are scored or none is.
        width = 1 if any(len(continuation) > 1 for _, _, continuation in requests) else None
        engine_requests = [self._scoring(context + rest, width) for _, context, rest in requests]
        answers = [(0.0, True)] * len(requests)
        for index, completion in self._complete(engine_requests, "loglikelihood", disable_tqdm):
            texts, _, continuation = requests[index]
            scores = [*(completion.prompt_logprobs or ()), *(completion.logprobs or ())]
            pairs = list(zip(reversed(continuation), reversed(scores), strict=False))
            answers[index] = (
                math.fsum(score.logprob for _, score in pairs),
                all(score.top_ids[0] == token for token, score in pairs),
            )
            if texts is not None:
                self.cache_hook.add_partial("loglikelihood", texts, answers[index])
        return answers

    def _scoring(self, tokens: list[int], width: int | None) -> EngineRequest:
        """Score `tokens`. The last is forced as output, where it needs no place in the context."""
        *prompt, last = tokens[-(self.max_length + 1) :]
        forced = SamplingParams(logit_bias={last: _FORCING_BIAS}, temperature=0)
        return EngineRequest(prompt, 1, forced, logprobs=1, prompt_logprobs=width)

    def _engine_request(self, context: str, settings: dict[str, Any], repeat: int) -> EngineRequest:
        given = self._defaults | dict(normalize_gen_kwargs(settings, _MAX_GENERATED))
        wanted = GenerationArguments.check("generation_kwargs", given)
        room = self.max_length - wanted.max_gen_toks
        if room < 1:
            raise UsageError(f"max_gen_toks must be below max_length, {self.max_length}.")
        salt = f"{self._arguments.seed}/{repeat}/{context}".encode(errors="replace")
        named = map(self._tokenizer.added_id, wanted.until)
        return EngineRequest(
            prompt=self.tok_encode(context)[-room:] or [self.prefix_token_id],
            max_tokens=wanted.max_gen_toks,
            sampling=wanted.sampling(int.from_bytes(hashlib.sha256(salt).digest()[:8])),
            min_tokens=min(wanted.min_new_tokens, wanted.max_gen_toks),
            stop_token_ids=self._end_ids | self._tokenizer.special_ids.intersection(named),
            stop_strings=tuple(filter(None, wanted.until)),
        )

    def _complete(
        self, requests: list[EngineRequest], kind: str, is_quiet: bool
    ) -> Iterator[tuple[int, Completion]]:
        ended = self._session.complete(requests)
        yield from tqdm(ended, f"Running {kind} requests", len(requests), disable=is_quiet)

    def _named_id(self, name: str, otherwise: int) -> int:
        text = self._tokenizer.named_tokens.get(name)
        return self._tokenizer.encode(text, add_special_tokens=False)[-1] if text else otherwise
