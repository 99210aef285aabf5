"""Weight formats, error bounds and attention steps for the kernels' tests."""

from dataclasses import dataclass, field, replace

import torch

from batchmill.kernels.fp8 import fits_fp8, has_fp8
from batchmill.kernels.hadamard import widest
from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.kernels.ops.attention import AttentionMetadata, AttentionSpec
from batchmill.kernels.ops.rows import Norm
from batchmill.kernels.weights import Encoding, Format

CPU = torch.device("cpu")


def dense(dtype):
    return Format(Encoding.FLOAT, 8 * dtype.itemsize, dtype, None, 0, False)


def integer(bits, group_size=None, *, asymmetric=False, reordered=False):
    zero = None if asymmetric else 1 << bits - 1
    return Format(Encoding.INT, bits, None, group_size, zero, reordered)


def fp8(group_size=None):
    return Format(Encoding.FP8, 8, None, group_size, 0, False)


def fp4(group_size):
    return Format(Encoding.FP4, 4, None, group_size, 0, False)


def rotated(form, inputs):
    return form._replace(rotation=widest(inputs))


ROTATED_INT8 = rotated(integer(8), 1024)
E8P = Format(Encoding.E8P, 2, None, None, 0, False)
MULTIPLIED = Format(Encoding.INT, 4, None, 16, None, False, two_level=True)
MAIN_FORMATS = [dense(torch.bfloat16), integer(8), integer(4, 32, asymmetric=True, reordered=True)]
FORMATS = [
    *MAIN_FORMATS,
    dense(torch.float16),
    dense(torch.float32),
    integer(8, 128, asymmetric=True),
    integer(4, 128),
    integer(4, 20, asymmetric=True),
    integer(3, 64, asymmetric=True),
    integer(2, 16, asymmetric=True),
    fp8(),
    fp8(128),
    fp8(32),
    fp4(8),
    fp4(16),
    fp4(32),
    E8P,
    MULTIPLIED,
]


def tolerance(backend, int8_cache=False, form=None):
    """The error allowed, as a share of the largest value in its row. `form` is the weight's."""
    if int8_cache:  # see check/attention.py
        return 4e-2
    if backend.dtype == torch.float32:
        return 1e-5
    if form and has_fp8(backend.isa) and fits_fp8(form):  # e4m3's largest error, twice if gated
        return 2 / 16
    if backend.name == "cpu" or (form and form.rotation > 1):  # inputs may be int8
        return 3e-2
    return 4 * torch.finfo(backend.dtype).eps


def assert_close(found, expected, share):
    assert found.shape == expected.shape
    error = (found.cpu().double() - expected).abs().amax(-1)
    worst = (error / expected.abs().amax(-1).clamp(min=1e-37)).max().item()
    assert worst <= share


def assert_same_bits(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[found.element_size()]
    torch.testing.assert_close(found.cpu().view(bits), expected.cpu().view(bits))


def served(backend, x):
    """x on the device, in the type that the back end's kernels pass to each other."""
    return x.to(backend.device, backend.activation_dtypes[0])


def random_norm(width, generator):
    return Norm(0.5 + torch.rand(width, generator=generator), 1e-5)


def attention_spec(heads, kv_heads, head_dim, window=None, normed=False, pairs=None, **changes):
    generator = torch.Generator().manual_seed(head_dim)
    angles = torch.arange(4096)[:, None] * 1e4 ** -torch.linspace(0, 1, pairs or head_dim // 2)
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
    norms = [random_norm(head_dim, generator) if normed else None for _ in range(2)]
    spec = AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, rotary, window, *norms)
    return replace(spec, **changes)


def random_qkv(spec, tokens, generator):
    width = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
    return torch.randn(tokens, width, generator=generator)


@dataclass
class Sequence:
    qkv: torch.Tensor  # of all its tokens
    blocks: list = field(default_factory=list)
    done: int = 0


class Layer:
    """An attention kernel with a cache that starts as NaN, and hands out its blocks at random.

    Its inputs are rounded to `dtype`, by default the type that the back end's projections return.
    """

    def __init__(self, backend, spec, blocks=64, dtype=None):
        self.device = backend.device
        self.dtype = dtype or backend.activation_dtypes[0]
        rotary = None if spec.rotary is None else spec.rotary.to(self.device)
        self.kernel = backend.make(replace(spec, rotary=rotary))
        self.cache = self.kernel.new_cache(blocks)
        self.cache.view(torch.uint8).fill_(255)
        self.free = torch.randperm(blocks, generator=torch.Generator().manual_seed(1)).tolist()

    def admit(self, qkv, parent=None, shared_blocks=0):
        """A new sequence. It may start with a parent's first blocks, in place of its own tokens."""
        blocks = parent.blocks[:shared_blocks] if parent else []
        blocks += [
            self.free.pop() for _ in range(len(blocks) * BLOCK_TOKENS, len(qkv), BLOCK_TOKENS)
        ]
        return Sequence(qkv, blocks, shared_blocks * BLOCK_TOKENS)

    def step(self, chunks, padding=0):
        """Run the next tokens of each (sequence, count). Returns each one's rows, then the rest."""
        counts = [count for _, count in chunks]
        positions = [p for s, count in chunks for p in range(s.done, s.done + count)]
        owners = [index for index, count in enumerate(counts) for _ in range(count)]
        width = max(len(s.blocks) for s, _ in chunks)
        tables = [s.blocks + [0] * (width - len(s.blocks)) for s, _ in chunks]
        columns = (
            positions + [-1] * padding,
            owners + [0] * padding,
            torch.tensor([0, *counts] + [0] * padding).cumsum(0).tolist(),
            tables + [[0] * width] * padding,
        )
        batch = AttentionMetadata(
            *(torch.tensor(c, dtype=torch.int32, device=self.device) for c in columns)
        )
        rows = [s.qkv[s.done : s.done + count] for s, count in chunks]
        qkv = torch.cat([*rows, torch.full((padding, rows[0].shape[1]), torch.nan)])
        for sequence, count in chunks:
            sequence.done += count
        output = self.kernel(qkv.to(self.device, self.dtype), batch, self.cache).cpu()
        return output.split([*counts, padding] if padding else counts)

    def whole(self, qkv):
        return self.step([(self.admit(qkv), len(qkv))])[0]
