"""The layers that follow pooling. They see one row a text, so they stay in float32."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.rows import SoftCap
from batchmill.kernels.weights import Weight
from batchmill.worker.checkpoint.matrix import Matrix
from batchmill.worker.checkpoint.tensors import Tensors
from batchmill.worker.checkpoint.weight_files import dense_weight_files, files_in
from batchmill.worker.layers.linear import make_linear
from batchmill.worker.models.config import ModelConfig

Head = list[Callable[[Tensor], Tensor]]


def head_layer(matrix: Matrix, backend: Backend, has_tanh: bool) -> Head:
    """A soft cap of 1 is tanh."""
    linear = make_linear(backend, [matrix], float32_output=True, full_precision=True)
    return [linear, backend.make(SoftCap(matrix.weight.outputs, 1.0))] if has_tanh else [linear]


def dense_layers(folder: Path, config: ModelConfig, backend: Backend) -> Head:
    """sentence-transformers' Dense modules, each of which has a weight file of its own."""
    assert config.pooling is not None
    head: Head = []
    paths = dense_weight_files(config, files_in(folder))
    for dense, path in zip(config.pooling.dense, paths, strict=True):
        tensors = Tensors([path], backend.device)
        weight = Weight.dense(tensors.read("linear.weight", (dense.outputs, dense.inputs)))
        bias = tensors.vector("linear.bias", dense.outputs) if dense.bias else None
        head += head_layer(Matrix(weight, bias), backend, dense.activation == "tanh")
    return head
