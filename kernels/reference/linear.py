"""Matrix products: widen the weight to float32, then multiply."""

import torch
from torch import Tensor

from batchmill.kernels import lattice
from batchmill.kernels.interface import Projection
from batchmill.kernels.reference.rows import by_tiles, gated_activation, rms_norm
from batchmill.kernels.weights import Encoding, Weight, unpack_bits


def dequantize(weight: Weight) -> Tensor:
    """The float32 matrix [N, K] that a weight stands for."""
    match weight.encoding:
        case Encoding.FLOAT:
            return weight.codes.float()
        case Encoding.INT:
            values = unpack_bits(weight.codes, weight.bits, weight.inputs).float()
        case Encoding.FP8:
            values = weight.codes.view(torch.float8_e4m3fn).float()
        case Encoding.E8P:
            values = lattice.decode(weight.codes).float() / 4
    assert weight.scales is not None
    columns = torch.arange(weight.inputs, device=values.device)
    group = columns // (weight.group_size or weight.inputs)
    zeros = weight.zeros if isinstance(weight.zeros, int) else weight.zeros[:, group]
    matrix = (values - zeros) * weight.scales.float()[:, group]
    return matrix if weight.order is None else matrix[:, weight.order.argsort()]


class ReferenceLinear:
    def __init__(self, projection: Projection, device: torch.device) -> None:
        fields = vars(projection.weight).values()
        self._weight = Weight(*(v.to(device) if hasattr(v, "to") else v for v in fields))
        self._bias = None if projection.bias is None else projection.bias.to(device).float()
        self._norm = projection.norm
        self._gated = projection.gated
        self.outputs = projection.weight.outputs // (2 if projection.gated else 1)

    def __call__(self, x: Tensor) -> Tensor:
        matrix = dequantize(self._weight)

        def project(tile: Tensor) -> Tensor:
            y = (rms_norm(tile, self._norm) if self._norm else tile) @ matrix.T
            if self._bias is not None:
                y += self._bias
            return gated_activation(y) if self._gated else y

        return by_tiles(project, x)

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        residual += self(x) * scale


class ReferenceGroupedLinear:
    def __init__(self, experts: list[ReferenceLinear]) -> None:
        self._experts = experts

    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        expert_of_pair = experts.flatten()
        x = x.repeat_interleave(len(expert_of_pair) // len(x), dim=0)
        y = torch.empty(len(x), self._experts[0].outputs, device=x.device)
        for expert in expert_of_pair.unique().tolist():
            pairs = expert_of_pair == expert
            y[pairs] = self._experts[expert](x[pairs])
        return y
