"""transformers, and so vLLM, splits words as the class named in tokenizer_config.json does,
whatever tokenizer.json says. The same text must give the same ids here."""

from typing import Any

from tokenizers import normalizers, pre_tokenizers

from batchmill.worker.tokenizing.stages import steps_of

# The families that have no text to write, and the class that each implies.
ENCODER_CLASSES = {
    "bert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}


def split_as_named_class(backend: Any, settings: dict[str, Any], family: str) -> None:
    name = str(settings.get("tokenizer_class") or ENCODER_CLASSES.get(family)).removesuffix("Fast")
    if family == "llama":
        _split_as_llama(backend, settings, name)
    elif family in ENCODER_CLASSES:
        _split_as_encoder(backend, settings, name)


def gives_token_types(settings: dict[str, Any]) -> bool:
    """Whether the model is told which text of a pair each token belongs to."""
    if isinstance(inputs := settings.get("model_input_names"), list):
        return "token_type_ids" in inputs
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    return name not in ("RobertaTokenizer", "XLMRobertaTokenizer", "TokenizersBackend")


def _split_as_llama(backend: Any, settings: dict[str, Any], name: str) -> None:
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps_of(backend.decoder))
    pads = settings.get("add_prefix_space")
    if name == "GPT2Tokenizer" and is_byte_level:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(pads))
    elif name == "LlamaTokenizer" and not is_byte_level:
        scheme = "never" if pads is False else "always" if settings.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)


def _split_as_encoder(backend: Any, settings: dict[str, Any], name: str) -> None:
    kind = type(backend.model).__name__
    if name == "BertTokenizer" and kind == "WordPiece":
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif name == "XLMRobertaTokenizer" and kind == "Unigram":
        scheme = "always" if settings.get("add_prefix_space", True) else "never"
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace("▁", scheme)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
