"""Builds a rank's share of each decoder layer from a checkpoint."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.attention import AttentionSpec
from batchmill.kernels.ops.linear import Projection, dequantize
from batchmill.kernels.ops.router import RouterSpec
from batchmill.kernels.ops.rows import Norm
from batchmill.kernels.weights import Weight
from batchmill.worker.errors import ModelError
from batchmill.worker.layers.linear import make_gated_experts, make_grouped, make_linear
from batchmill.worker.loader.checkpoint import Checkpoint
from batchmill.worker.loader.matrix import Matrix
from batchmill.worker.models.config import Experts, ModelConfig
from batchmill.worker.models.model import (
    Branch,
    Layer,
    MixtureOfExperts,
    Mlp,
    SharedExpert,
    SummedOverRanks,
)
from batchmill.worker.models.rank import Rank

# Writers differ in what they call the parts of a mixture of experts.
BLOCKS = ("mlp", "block_sparse_moe")
ROUTERS = ("gate", "router.layer", "router")
STACKED_EXPERTS = {"experts.gate_up_proj": "experts.down_proj", "input_linear": "output_linear"}


@dataclass(frozen=True)
class LayerBuilder:
    config: ModelConfig
    checkpoint: Checkpoint
    backend: Backend
    rank: Rank
    rotary: Tensor

    def layer(self, index: int) -> Layer:
        config, checkpoint, rank = self.config, self.checkpoint, self.rank
        prefix = f"model.layers.{index}"
        queries = rank.share(config.heads, config.head_dim)
        keys = rank.share(config.kv_heads, config.head_dim)
        norm = checkpoint.norm(f"{prefix}.input_layernorm", config.width)
        qkv = make_linear(
            self.backend,
            [
                self._heads(f"{prefix}.self_attn.q_proj", config.heads, queries, norm),
                self._heads(f"{prefix}.self_attn.k_proj", config.kv_heads, keys, norm),
                self._heads(f"{prefix}.self_attn.v_proj", config.kv_heads, keys, norm),
            ],
            norm,
        )
        spec = AttentionSpec(
            heads=len(queries) // config.head_dim,
            kv_heads=len(keys) // config.head_dim,
            head_dim=config.head_dim,
            scale=config.attention_scale,
            rotary=self.rotary,
            window=config.windows[index],
            query_norm=self._head_norm(f"{prefix}.self_attn.q_norm"),
            key_norm=self._head_norm(f"{prefix}.self_attn.k_norm"),
        )
        shape = config.width, config.heads * config.head_dim
        output = checkpoint.matrix(f"{prefix}.self_attn.o_proj", shape, columns=queries)
        return Layer(
            qkv,
            self.backend.make(spec),
            self._summed(make_linear(self.backend, [output]), output.scattered_inputs),
            self._summed(self._feed_forward(prefix, index)),
        )

    def _summed(self, part: Branch, scattered_inputs: Tensor | None = None) -> Branch:
        return part if self.rank.count == 1 else SummedOverRanks(part, self.rank, scattered_inputs)

    def _heads(self, name: str, heads: int, rows: range, norm: Norm) -> Matrix:
        if self.config.qkv_bias and f"{name}.bias" not in self.checkpoint.tensors:
            raise ModelError(f"The checkpoint has no tensor {name}.bias.")
        shape = heads * self.config.head_dim, self.config.width
        return self.checkpoint.matrix(name, shape, rows, after=norm)

    def _head_norm(self, name: str) -> Norm | None:
        return self.checkpoint.norm(name, self.config.head_dim) if self.config.head_norms else None

    def _feed_forward(self, prefix: str, index: int) -> Branch:
        norm = self.checkpoint.norm(f"{prefix}.post_attention_layernorm", self.config.width)
        experts = self.config.experts
        if experts and index in experts.layers:
            return self._mixture(prefix, experts, norm)
        return self._mlp(f"{prefix}.mlp", self.config.mlp_width, norm)

    def _mlp(self, prefix: str, inner: int, norm: Norm | None, float32_output: bool = False) -> Mlp:
        gate_up, down = self._mlp_matrices(prefix, inner, norm)
        return Mlp(
            make_linear(self.backend, gate_up, norm, gated=True),
            make_linear(self.backend, [down], float32_output=float32_output),
        )

    def _mlp_matrices(
        self, prefix: str, inner: int, norm: Norm | None
    ) -> tuple[list[Matrix], Matrix]:
        checkpoint, width = self.checkpoint, self.config.width
        gate, up, down = (
            checkpoint.first_of(f"{prefix}.{usual}", f"{prefix}.{numbered}")
            for usual, numbered in [("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")]
        )
        share = self.rank.share(inner)
        last = checkpoint.matrix(down, (width, inner), columns=share)
        rows = share if last.scattered_inputs is None else last.scattered_inputs
        return [checkpoint.matrix(n, (inner, width), rows, after=norm) for n in (gate, up)], last

    def _mixture(self, prefix: str, experts: Experts, norm: Norm) -> MixtureOfExperts:
        backend, checkpoint = self.backend, self.checkpoint
        routers = {f"{prefix}.{b}.{router}": f"{prefix}.{b}" for b in BLOCKS for router in ROUTERS}
        name = checkpoint.first_of(*routers)
        block = routers[name]
        router = checkpoint.stored(name, (experts.count, self.config.width))
        gate_ups, downs = [], []
        for index in range(experts.count):
            gate_up, down = self._expert(block, experts, index, norm)
            gate_ups.append(gate_up)
            downs.append(down)
        down_kernel = make_grouped(backend, downs, experts.per_token)
        downs.clear()
        return MixtureOfExperts(
            backend.make(norm),
            make_linear(backend, [router], full_precision=True),
            backend.make(
                RouterSpec(experts.count, experts.per_token, experts.renormalize, self.config.width)
            ),
            make_gated_experts(backend, gate_ups, experts.per_token),
            down_kernel,
            self._shared_expert(block, experts.shared_width) if experts.shared_width else None,
        )

    def _expert(
        self, block: str, experts: Experts, index: int, norm: Norm
    ) -> tuple[list[Matrix], Matrix]:
        for gate_up, down in STACKED_EXPERTS.items():
            if self.checkpoint.has(f"{block}.{gate_up}"):
                names = f"{block}.{gate_up}", f"{block}.{down}"
                return self._stacked_expert(*names, experts, index, norm)
        return self._mlp_matrices(f"{block}.experts.{index}", experts.width, norm)

    def _stacked_expert(
        self, gate_up: str, down: str, experts: Experts, index: int, norm: Norm
    ) -> tuple[list[Matrix], Matrix]:
        """From tensors that hold each expert's rows after the last one's."""
        read, width, inner = self.checkpoint.matrix, self.config.width, experts.width
        share = self.rank.share(inner)
        own_rows = range(index * width, (index + 1) * width)
        last = read(down, (experts.count * width, inner), own_rows, share)

        def half(first: int) -> Matrix:
            run = range(first + share.start, first + share.stop)
            rows = run if last.scattered_inputs is None else first + last.scattered_inputs
            return read(gate_up, (experts.count * 2 * inner, width), rows, after=norm)

        return [half(2 * index * inner), half((2 * index + 1) * inner)], last

    def _shared_expert(self, block: str, inner: int) -> SharedExpert:
        gate = self.checkpoint.stored(f"{block}.shared_expert_gate", (1, self.config.width))
        if gate.sides or gate.bias is not None:
            raise ModelError(f"{block}.shared_expert_gate should be a plain row of weights.")
        row = dequantize(gate.weight)
        beside_zero = Weight.dense(torch.cat([row, torch.zeros_like(row)]))
        return SharedExpert(
            self._mlp(f"{block}.shared_expert", inner, None, float32_output=True),
            self.backend.make(Projection(beside_zero, full_precision=True)),
            self.backend.make(RouterSpec(2, 2, renormalize=False, width=None)),
        )
