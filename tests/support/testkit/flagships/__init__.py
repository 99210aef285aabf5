"""The published settings of the models that people run most. README.md gives their sources."""

import json
import tempfile
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

from batchmill.worker.models.blocks import Attention, PerLayerEmbedding, Residual
from batchmill.worker.models.config import ModelConfig, read_config

FLAGSHIPS = json.loads(Path(__file__).with_name("configs.json").read_text())


def config_from(settings: dict) -> ModelConfig:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        return read_config(Path(folder))


def first_of_its_kind(config: ModelConfig) -> dict[str, str]:
    """For each layer, the first one that differs from it only by its place in the model."""
    firsts: dict[Hashable, str] = {}
    return {
        name: firsts.setdefault(repr([*map(_anywhere, layer)]), name)
        for name, layer in config.decoder.layers.items()
    }


def one_layer_of_each_kind(config: ModelConfig) -> ModelConfig:
    layers = {name: config.decoder.layers[name] for name in first_of_its_kind(config).values()}
    return replace(config, network=replace(config.decoder, layers=layers))


def _anywhere(residual: Residual) -> Residual:
    match block := residual.block:
        case Attention(kv_layer=str()):
            block = replace(block, kv_layer="earlier")
        case PerLayerEmbedding():
            block = replace(block, layer=0)
    return replace(residual, block=block)
