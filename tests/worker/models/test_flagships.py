"""The real settings of the flagships are accepted, and describe the tensors that they come with."""

from collections import defaultdict
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from batchmill.worker.checkpoint import tensors
from batchmill.worker.checkpoint.containers import Entry
from batchmill.worker.checkpoint.formats import format_for
from batchmill.worker.checkpoint.reader import Checkpoint
from batchmill.worker.layers.parallel import SINGLE_RANK
from batchmill.worker.layers.rope import rotary_table
from batchmill.worker.loader.build import build_model
from batchmill.worker.models.split import check_split
from testkit.flagships import FLAGSHIPS, config_from, first_of_its_kind, one_layer_of_each_kind
from testkit.models import tensor_shapes

META = torch.device("meta")
TOWERS = ("vision", "visual", "audio", "multi_modal_projector")


@pytest.mark.parametrize("name", FLAGSHIPS)
def test_a_flagship_is_accepted_on_one_device_and_on_two(name):
    config = config_from(FLAGSHIPS[name])
    assert bool(format_for(config.quantization)) == ("quantization_config" in FLAGSHIPS[name])
    for ranks in (1, 2):
        check_split(config.decoder, ranks)


class ShapesOnly:
    """A `Container` that counts the values read from each tensor."""

    def __init__(self, shapes):
        self.entries = {name: Entry(torch.bfloat16, shape) for name, shape in shapes.items()}
        self.values_read = defaultdict(int)

    def read(self, name, rows, columns):
        self.values_read[name] += len(rows) * len(columns)
        return torch.empty(len(rows), len(columns), dtype=torch.bfloat16, device=META)


@pytest.mark.slow
@pytest.mark.parametrize("name", FLAGSHIPS)
def test_a_flagship_reads_just_the_tensors_that_transformers_saves(name, tmp_path, monkeypatch):
    settings = {k: v for k, v in FLAGSHIPS[name].items() if k != "quantization_config"}
    config = config_from(settings)
    firsts = first_of_its_kind(config)
    by_layer, shapes = defaultdict(dict), {}
    for stored, shape in tensor_shapes(settings).items():
        *start, rest = tensors.plain_name(stored).split(".", 3)
        if (layer := ".".join(start)) in firsts:
            by_layer[layer][rest] = shape
        if firsts.get(layer, layer) == layer and not any(tower in stored for tower in TOWERS):
            shapes[stored] = shape
    assert [layer for layer, first in firsts.items() if by_layer[layer] != by_layer[first]] == []

    container = ShapesOnly(shapes)
    (tmp_path / "model.safetensors").touch()
    monkeypatch.setattr(tensors, "open_container", lambda path: container)
    monkeypatch.setattr(tensors, "_finite", lambda tensor: True)
    monkeypatch.setattr(torch.Tensor, "any", lambda bias: True)
    config = one_layer_of_each_kind(config)
    checkpoint = Checkpoint(tmp_path, config, META, None)
    rotary = partial(rotary_table, positions=1, device=META)
    build_model(config, checkpoint, Mock(device=META), SINGLE_RANK, rotary)
    partly_read = {
        stored
        for stored, shape in shapes.items()
        if container.values_read[stored] < torch.Size(shape).numel()
    }
    # Every layer has some rows of this one, and not all the layers were built.
    assert {stored for stored in partly_read if "per_layer_model_projection" not in stored} == set()
