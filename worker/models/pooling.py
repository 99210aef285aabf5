"""How a model makes a vector or a score of a text, as its sentence-transformers files declare."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from batchmill.worker.errors import ModelError
from batchmill.worker.fields import Fields, read_optional

MODULES_FILE = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
# The first that exists counts. Early releases named it after the family.
_INPUT_FILES = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta"))
SETTINGS_FILES = (MODULES_FILE, _MODEL_FILE, *_INPUT_FILES)
GENERATORS = ("ForCausalLM", "ForConditionalGeneration")
HOW_TO_EMBED = "To embed, pass --embed, or give the line the url /v1/embeddings and an 'input'."

Mode = Literal["cls", "mean", "last"]

_MODES: dict[str, Mode] = {"cls": "cls", "mean": "mean", "lasttoken": "last"}
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_CONFIGURED = ("Pooling", "Dense", "LogitScore")  # modules with a folder that is read
_EMBEDDER = re.compile(r"Transformer Pooling( Dense)*( Normalize)?")
# Of the arguments that sentence-transformers passes on to transformers, these change no number.
_IDLE_ARGUMENTS = frozenset(
    {"trust_remote_code", "use_cache", "use_fast", "padding", "padding_side", "pad_to_multiple_of"}
)
_FOLDER_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


@dataclass(frozen=True)
class Dense:
    """activation(linear(x)). `folder` has `linear.weight`, and with `bias` also `linear.bias`."""

    folder: str
    inputs: int
    outputs: int
    bias: bool
    activation: Literal["tanh"] | None


@dataclass(frozen=True)
class Pooling:
    """The engine applies `mode`, and then `dense` or a classifier. The frontend does the rest."""

    task: Literal["embed", "score"]
    mode: Mode
    max_length: int  # in tokens, the special ones included
    width: int  # of what the engine returns
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    default_dimensions: int | None = None
    sigmoid: bool = False  # makes a score of a logit
    # A model that generates scores by the first of these tokens' logit, less the second's.
    answer_tokens: tuple[int, ...] = ()
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True
    template_variables: Mapping[str, Any] | None = None  # None: no chat template is applied


class _Module(NamedTuple):
    kind: str
    folder: str


def read_pooling(
    folder: Path, config: Fields, context_length: int, *, is_encoder: bool
) -> Pooling | None:
    """None for a model that only generates, which it may do whatever else its files declare."""
    if is_encoder or not is_generator(config):
        return declared_pooling(folder, config, context_length, is_encoder=is_encoder)
    with suppress(ModelError):
        if _modules(folder):
            return declared_pooling(folder, config, context_length, is_encoder=False)
    return None


def declared_pooling(
    folder: Path, config: Fields, context_length: int, *, is_encoder: bool
) -> Pooling:
    """Raises ModelError for what is not supported."""
    modules = _modules(folder)
    model = Fields.read(folder / _MODEL_FILE) if modules else Fields(_MODEL_FILE, {})
    found = (Fields.read(folder / name) for name in _INPUT_FILES if modules)
    inputs = next(filter(None, found), Fields(_INPUT_FILES[0], {}))
    kind = model.choice(
        "model_type", "SentenceTransformer", ("SentenceTransformer", "CrossEncoder")
    )
    _refuse_unapplied(inputs)
    length = _max_length(folder, inputs, context_length)
    is_classifier = _is_class(config, ("ForSequenceClassification",))
    if kind == "CrossEncoder" or (is_classifier and not modules):
        pooling = _scorer(folder, config, model, modules, length, is_encoder)
    else:
        pooling = _embedder(folder, config, modules, length, is_encoder)
    is_templated = "message" in inputs.section("modality_config") or (
        not modules and not is_encoder and is_classifier
    )
    if inputs.flag("do_lower_case") and not is_encoder and is_generator(config):
        raise inputs.invalid("do_lower_case", "false")  # the model's prompts share the tokenizer
    variables = inputs.section("processing_kwargs").section("chat_template").values
    named = model.section("prompts")
    prompts = {name: named.text(name, "") for name in named.values}
    return replace(
        pooling,
        default_dimensions=model.integer("truncate_dim") if "truncate_dim" in model else None,
        lower_case=inputs.flag("do_lower_case"),
        prompts=prompts,
        default_prompt=prompts.get(model.text("default_prompt_name", ""), ""),
        template_variables=variables if is_templated else None,
    )


def find_pooling_settings(folder: Path, get: Callable[[str], Path | None]) -> list[Path]:
    """The files that `read_pooling` reads. `get` puts one into `folder`, if the model has it."""
    if not (listing := get(MODULES_FILE)):
        return []
    found = [listing, get(_MODEL_FILE), next(filter(None, map(get, _INPUT_FILES)), None)]
    with suppress(ModelError):  # `read_pooling` decides whether that matters
        names = [f"{m.folder}/config.json" for m in _modules(folder) if m.kind in _CONFIGURED]
        found += map(get, names)
    return [path for path in found if path]


def is_generator(config: Fields) -> bool:
    return not config.items("architectures", str) or _is_class(config, GENERATORS)


def _is_class(config: Fields, endings: tuple[str, ...]) -> bool:
    return any(name.endswith(endings) for name in config.items("architectures", str))


def _modules(folder: Path) -> list[_Module]:
    try:
        listed = json.loads(read_optional(folder / MODULES_FILE) or "[]")
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{MODULES_FILE} is not valid JSON: {error}.") from error
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise ModelError(f"{MODULES_FILE} should hold a list of objects.")
    modules = []
    for entry in (Fields(MODULES_FILE, values) for values in listed):
        path, name = entry.text("path", ""), entry.text("type")
        is_standard = name.startswith("sentence_transformers.")
        kind = name.rpartition(".")[2] if is_standard else name
        if kind == "Transformer" and path:
            raise entry.invalid("path", "empty for the Transformer")
        if kind in _CONFIGURED and not _FOLDER_NAME.fullmatch(path):
            raise entry.invalid("path", "the name of a folder beside it")
        if kind != "Dropout":
            modules.append(_Module(kind, path))
    return modules


def _settings_of(folder: Path, module: _Module) -> Fields:
    name = f"{module.folder}/config.json"
    if not (settings := Fields.read(folder / name)):
        raise ModelError(f"The model's {name} is missing or empty; {MODULES_FILE} names it.")
    return Fields(name, settings.values)


def _refuse_unapplied(inputs: Fields) -> None:
    tasks = "feature-extraction", "sequence-classification", "text-generation", "any-to-any"
    inputs.choice("transformer_task", tasks[0], tasks)
    outputs = "last_hidden_state", "logits"
    for kind in ("text", "message"):
        if output := inputs.section("modality_config").section(kind):
            output.choice("method_output_name", outputs[0], outputs)
    names = "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"
    processing = inputs.section("processing_kwargs")
    for passed in (*map(inputs.section, names), *map(processing.section, ("text", "common"))):
        if keys := passed.values.keys() - _IDLE_ARGUMENTS - {"model_max_length", "max_length"}:
            raise ModelError(f"The setting {min(keys)[:80]} in {passed.source} is not supported.")


def _max_length(folder: Path, inputs: Fields, context_length: int) -> int:
    processing = inputs.section("processing_kwargs")
    for settings, key in (
        (processing.section("text"), "max_length"),
        (processing.section("common"), "max_length"),
        (inputs.section(inputs.first_of("tokenizer_args", "processor_kwargs")), "model_max_length"),
        (inputs, "max_seq_length"),
    ):
        if key in settings:
            return min(settings.integer(key), context_length)
    stated = Fields.read(folder / "tokenizer_config.json").values.get("model_max_length")
    is_limit = isinstance(stated, int | float) and 0 < stated < context_length  # 1e30 means none
    return int(stated) if stated and is_limit else context_length


def _embedder(
    folder: Path, config: Fields, modules: list[_Module], length: int, is_encoder: bool
) -> Pooling:
    width = (config.section("text_config") or config).integer("hidden_size")
    if not modules:  # sentence-transformers' default for an encoder, and vLLM's for a decoder
        mode: Mode = "mean" if is_encoder else "last"
        return Pooling("embed", mode, length, width, normalize=not is_encoder)
    if not _EMBEDDER.fullmatch(" ".join(module.kind for module in modules)):
        raise _unsupported_modules(modules, "Pooling, any Dense and perhaps Normalize")
    if not is_encoder and "AutoModel" in config.section("auto_map"):
        raise ModelError("This model embeds with code of its own (auto_map), which is never run.")
    settings = _settings_of(folder, modules[1])
    dense = tuple(_dense(folder, module) for module in modules if module.kind == "Dense")
    for layer in dense:
        if layer.inputs != width:
            raise ModelError(f"{layer.folder} takes {layer.inputs} numbers, and is given {width}.")
        width = layer.outputs
    mode = _mode(settings, is_encoder)
    pools_prompt = mode == "last" or settings.flag("include_prompt", True)
    normalize = modules[-1].kind == "Normalize"
    return Pooling("embed", mode, length, width, dense, normalize, pools_prompt=pools_prompt)


def _mode(settings: Fields, is_encoder: bool) -> Mode:
    flagged = [name for flag, name in _MODE_FLAGS.items() if settings.flag(flag)]
    name = " and ".join(settings.items("pooling_mode", str) or flagged or ["mean"])
    allowed = list(_MODES) if is_encoder else ["lasttoken"]
    if name not in allowed:
        raise ModelError(
            f"The pooling mode '{name}' in {settings.source} is not supported for "
            f"{'an encoder' if is_encoder else 'a decoder'}. These are: {', '.join(allowed)}."
        )
    return _MODES[name]


def _dense(folder: Path, module: _Module) -> Dense:
    settings = _settings_of(folder, module)
    if settings.flag("use_residual"):
        raise settings.invalid("use_residual", "false")
    for key in ("module_input_name", "module_output_name"):
        settings.choice(key, "sentence_embedding", ("sentence_embedding",))
    return Dense(
        module.folder,
        settings.integer("in_features"),
        settings.integer("out_features"),
        settings.flag("bias", True),
        "tanh" if _applies(settings, "activation_function", "Tanh") else None,
    )


def _scorer(
    folder: Path,
    config: Fields,
    model: Fields,
    modules: list[_Module],
    length: int,
    is_encoder: bool,
) -> Pooling:
    kinds, tokens = [module.kind for module in modules[1:]], []
    if kinds == ["LogitScore"] and _is_class(config, GENERATORS) and not is_encoder:
        settings = _settings_of(folder, modules[1])
        tokens = [settings.integer(key, least=0) for key in ("true_token_id", "false_token_id")]
    elif kinds or not _is_class(config, ("ForSequenceClassification",)):
        raise _unsupported_modules(modules, "a classifier's head, or LogitScore on a causal model")
    elif (labels := len(config.section("id2label").values) or config.integer("num_labels", 2)) != 1:
        raise ModelError(
            f"This {config.items('architectures', str)[0]} has {labels} labels. Only classifiers "
            "with one, which score a pair of texts, are supported."
        )
    stated = (
        (model, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    sigmoid = next((_applies(s, key, "Sigmoid") for s, key in stated if key in s), True)
    mode: Mode = "cls" if is_encoder else "last"
    return Pooling("score", mode, length, 1, sigmoid=sigmoid, answer_tokens=tuple(tokens))


def _applies(settings: Fields, key: str, activation: str) -> bool:
    """Whether the key names that torch class, which is the default, or else Identity."""
    name = settings.text(key, activation).rpartition(".")[2]
    if name not in (activation, "Identity"):
        raise settings.invalid(key, f"torch's {activation} or Identity")
    return name == activation


def _unsupported_modules(modules: list[_Module], supported: str) -> ModelError:
    listed = ", ".join(module.kind[:80] for module in modules[:8])
    return ModelError(
        f"The modules in {MODULES_FILE} ({listed}) are not supported. After the Transformer may "
        f"come {supported}."
    )
