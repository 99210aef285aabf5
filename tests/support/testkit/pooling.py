"""Tiny models that embed or rerank, and a way to put requests to a model in this process."""

import json
from functools import cached_property

import numpy as np
import orjson
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors

from batchmill.jobs.endpoints import parse_request
from batchmill.worker.engine.ipc.messages import Load
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.engine.startup import start_encoder, start_engine
from batchmill.worker.frontend import Frontend
from batchmill.worker.models.config import read_config
from batchmill.worker.models.encoders import Encoder
from testkit.asking import TODAY
from testkit.models import edit_config, tiny_model

TEXTS = [
    "The quick brown fox.",
    "Crème brûlée à São Paulo, ÅNGSTRÖM İstanbul",
    "東京は日本の首都です。 한국어 😀",
    "",
    " \n\t ",
    "  two  spaces, a [SEP], a </s> and a tail ",
    "x" * 110 + " co-operate 3.14159 \x00\u200b\ufffd",
]
ENCODER_SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 2,
    "intermediate_size": 96,
    "vocab_size": 50,
}
QUERY_PROMPT = "Instruct: find the answer\nQuery:"


def write_json(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(content))
    return folder


def write_modules(folder, **modules):
    """modules.json and each module's settings, in the layout of sentence-transformers 2 to 5."""
    listed = [{"path": "", "type": "Transformer"}]
    for index, (kind, settings) in enumerate(modules.items(), 1):
        listed.append({"path": f"{index}_{kind}", "type": kind})
        if settings:
            write_json(folder, f"{index}_{kind}/config.json", settings)
    entries = [
        entry
        | {"idx": at, "name": str(at), "type": f"sentence_transformers.models.{entry['type']}"}
        for at, entry in enumerate(listed)
    ]
    return write_json(folder, "modules.json", entries)


def tiny_encoder(folder, name="BertModel"):
    import transformers

    kind = getattr(transformers, name)
    types = 2 if name.startswith("Bert") else 1
    shape = {"num_hidden_layers": 2, "max_position_embeddings": 80, "type_vocab_size": types}
    model = kind(kind.config_class(**ENCODER_SIZES, **shape, num_labels=1)).eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():  # norms and biases start at values that hide mistakes
        parameter.data += torch.randn(parameter.shape, generator=generator) / 8
    model.save_pretrained(folder)
    return model


def tiny_embedder(folder, family="qwen3", architecture="Qwen3ForCausalLM", dense=False, head=False):
    """As Qwen3-Embedding is published: no head, no `model.` in names, and a token after a text."""
    edit_config(tiny_model(folder, family), architectures=[architecture])
    if not head:
        tensors = load_file(folder / "model.safetensors")
        del tensors["lm_head.weight"]
        bare = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
        save_file(bare, folder / "model.safetensors", {"format": "pt"})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A <|endoftext|>", "$A $B <|endoftext|>", [("<|endoftext|>", 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    _edit_tokenizer_settings(folder)
    last = {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    modules = {"Pooling": {"word_embedding_dimension": 64, **last}}
    if dense:
        tanh = "torch.nn.modules.activation.Tanh"
        modules["Dense"] = {"in_features": 64, "out_features": 24, "activation_function": tanh}
    write_modules(folder, **modules, Normalize=None)
    if dense:
        layer = {"linear.weight": _normal(24, 64), "linear.bias": _normal(24)}
        save_file(layer, folder / "2_Dense" / "model.safetensors")
    prompts = {"prompts": {"query": QUERY_PROMPT, "document": ""}, "default_prompt_name": None}
    write_json(folder, "sentence_bert_config.json", {"max_seq_length": 200})
    return write_json(folder, "config_sentence_transformers.json", prompts)


def tiny_reranker(folder, chat_template, classifier=False):
    """A Qwen3 with tokens for yes and no, or with a classifier's head in the place of its own."""
    architecture = "Qwen3ForSequenceClassification" if classifier else "Qwen3ForCausalLM"
    edit_config(tiny_model(folder, "qwen3"), architectures=[architecture], pad_token_id=0)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(folder / "tokenizer.json"))
    _edit_tokenizer_settings(folder, chat_template=chat_template)
    if classifier:
        tensors = load_file(folder / "model.safetensors")
        tensors["score.weight"] = tensors.pop("lm_head.weight")[:1].clone()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        edit_config(folder, id2label={"0": "LABEL_0"})
    return folder


def _edit_tokenizer_settings(folder, **changes):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    write_json(folder, "tokenizer_config.json", settings | {"pad_token": "<|endoftext|>"} | changes)


def _normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 8


class LocalModel:
    """A frontend, and an engine that starts when it is first needed."""

    def __init__(self, folder, **machine):
        self.folder, self._config = folder, read_config(folder)
        self._machine = MachineOptions(
            **{"device": "cpu", "kv_cache_mb": 4, "threads": 1} | machine
        )
        self.frontend = Frontend(folder, self._config)

    @cached_property
    def _engine(self):
        if isinstance(self._config.network, Encoder):
            return start_encoder(Load(self.folder, self._machine, None, "float32"))[0]
        return start_engine(self.folder, self._machine, dtype="float32")[0]

    def prepare(self, endpoint, **body):
        return self.frontend.prepare(parse_request(f"/v1/{endpoint}", body), 0, TODAY)

    def refusal(self, endpoint, **body):
        try:
            self.prepare(endpoint, **body)
        except RequestFailed as failure:
            return failure
        raise AssertionError("the request was accepted")

    def ask(self, endpoint, **body):
        """The answer, after a trip through JSON."""
        return self.ask_together([self.prepare(endpoint, **body)])[0]

    def ask_together(self, prepared):
        engine = self._engine
        for key, request in enumerate(each for line in prepared for each in line.engine_requests):
            engine.add(key, request)
        while engine.busy:
            engine.run(engine.plan())
        outcomes = [outcome for _, outcome in sorted(engine.take_outcomes())]
        for outcome in outcomes:
            if isinstance(outcome, RequestFailed):
                raise outcome
        rest = iter(outcomes)
        answers = [
            self.frontend.render(line, [next(rest) for _ in line.engine_requests])
            for line in prepared
        ]
        return json.loads(orjson.dumps(answers))

    def embed(self, texts, **body):
        data = self.ask("embeddings", input=texts, **body)["data"]
        return np.array([entry["embedding"] for entry in data], np.float32)

    def score(self, pairs, **body):
        queries, documents = map(list, zip(*pairs, strict=True))
        data = self.ask("score", text_1=queries, text_2=documents, **body)["data"]
        return np.array([entry["score"] for entry in data])
