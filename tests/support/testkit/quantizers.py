"""Writes a float model again in each quantized format, sharing no code with the loader.

A writer takes a matrix [N, K] and returns the tensors to store, by suffix, and the matrix that
they stand for.
"""

import re
import shutil
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from batchmill.kernels.lattice import quarters
from testkit.models import edit_config

LINEAR = re.compile(r"(_proj|\.w[123]|_linear|\.in_proj_\w+|_input_gate|_projection)$")


def quantize_model(source, folder, settings, writer, head=False, stacks=None):
    """Returns the quantized model's folder, and that of a float model with the same values.

    `writer` is given each layer's name too, and may return None to leave it alone. `stacks` is a
    writer of experts stacked as bare parameters. Without it they are stored one by one.
    """
    stored, plain = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        module, result = name.removesuffix(".weight"), None
        wanted = LINEAR.search(module) and ".layers." in name and tensor.ndim > 1
        if wanted and module == name and stacks:
            result, prefix = stacks(tensor.float(), name), name
        elif wanted and module == name:
            result, prefix = _one_by_one(tensor.float(), name, writer), name.rpartition(".")[0]
        elif wanted or (head and module == "lm_head"):
            result, prefix = writer(tensor.float().flatten(0, -2), module), f"{module}."
        if result is None:
            stored[name] = plain[name] = tensor
        else:
            stored |= {prefix + suffix: part for suffix, part in result[0].items()}
            plain[name] = result[1].float().reshape(tensor.shape)
    folders = folder / "quantized", folder / "plain"
    for target, tensors in zip(folders, (stored, plain), strict=True):
        shutil.copytree(source, target)
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, target / "model.safetensors", {"format": "pt"})
    edit_config(folders[0], quantization_config=settings)
    return folders


def _one_by_one(stack, name, writer):
    parent, _, kind = name.rpartition(".")
    kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    tensors, values = {}, []
    for index, expert in enumerate(stack):
        for kind, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True):
            parts, rounded = writer(matrix, f"{parent}.{index}.{kind}")
            tensors |= {f".{index}.{kind}.{suffix}": part for suffix, part in parts.items()}
            values.append(rounded)
    return tensors, torch.cat(values)


def words(values, bits):
    """Each row as a little-endian bit stream in int32 words."""
    stream = (values.numpy().astype(np.int64)[..., None] >> np.arange(bits) & 1).astype(np.uint8)
    stream = stream.reshape(len(values), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    return torch.from_numpy(np.packbits(stream, axis=1, bitorder="little").view("<i4"))


def _seeded(name):
    return torch.Generator().manual_seed(sum(name.encode()))


def _round(matrix, bits, group_of_input, symmetric, zero_of_0=False):
    """Unsigned codes [N, K], scales and zero points [N, G], and the values they stand for."""
    groups = [matrix[:, group_of_input == group] for group in group_of_input.unique()]
    low = torch.stack([group.amin(1).clamp(max=0) for group in groups], 1)
    high = torch.stack([group.amax(1).clamp(min=0) for group in groups], 1)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    top = 2**bits - 1
    scales = ((high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(0, top)
    if zero_of_0:
        zeros[1::5, 0] = 0
    scale, zero = scales.float()[:, group_of_input], zeros[:, group_of_input]
    codes = (matrix / scale + zero).round().clamp(0, top)
    return codes, scales, zeros, (codes - zero) * scale


def _groups(inputs, size, shuffle_seed=None):
    groups = torch.arange(inputs) // (inputs if size == -1 else size)
    if shuffle_seed is None:
        return groups
    return groups[torch.randperm(inputs, generator=_seeded(shuffle_seed))]


def gptq(matrix, name, bits, group=32, sym=True, layout="v1", order=None, g_idx=True):
    """`order` is "shared" if layers with one input have one act-order, or "own"."""
    groups = _groups(matrix.shape[1], group, {None: None, "shared": "", "own": name}[order])
    codes, scales, zeros, values = _round(matrix, bits, groups, sym, zero_of_0=not sym)
    qzeros = words(zeros.T, bits).long()
    if layout == "old-3-bit":
        qzeros -= torch.tensor([0x24924924, 0x92492492, 0x49249249]).repeat(qzeros.shape[1] // 3)
    elif layout == "v1" and bits == 3:
        qzeros = words((zeros.T - 1) % 8, 3)
    elif layout == "v1":
        qzeros -= words(torch.ones(1, 32 // bits), bits)
    tensors = {"qweight": words(codes, bits).T, "qzeros": qzeros.int(), "scales": scales.T}
    return tensors | ({"g_idx": groups.int()} if g_idx else {}), values


def awq(matrix, name, group=32):
    codes, scales, zeros, values = _round(matrix, 4, _groups(matrix.shape[1], group), False)

    def interleaved(table):
        fields = table.T.reshape(table.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return words(fields.flatten(1), 4)

    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, values


def packed(matrix, name, bits, group, zeros=None, order=False):
    """compressed-tensors' pack-quantized. `zeros` is None (symmetric), "packed" or "int8"."""
    groups = _groups(matrix.shape[1], group, name if order else None)
    codes, scales, points, values = _round(matrix, bits, groups, zeros is None)
    tensors = {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(matrix.shape),
    }
    if order:
        tensors["weight_g_idx"] = groups.int()
    if zeros == "packed":
        tensors["weight_zero_point"] = words(points.T, bits).T
    elif zeros == "int8":
        tensors["weight_zero_point"] = (points - 2 ** (bits - 1)).to(torch.int8)
    return tensors, values


def scaled(matrix, name, dtype, block, suffix="weight_scale", extra=()):
    """int8 or FP8, with a scale for each `block` of (outputs, inputs); None spans the axis."""
    height, width = (size or whole for size, whole in zip(block, matrix.shape, strict=True))
    peaks = torch.nn.functional.max_pool2d(matrix.abs()[None], (height, width), ceil_mode=True)[0]
    scales = peaks / (127 if dtype == torch.int8 else 448)
    spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
    spread = spread[: matrix.shape[0], : matrix.shape[1]]
    codes = ((matrix / spread).round() if dtype == torch.int8 else matrix / spread).to(dtype)
    tensors = {"weight": codes, suffix: scales.squeeze() if scales.numel() == 1 else scales}
    return tensors | {unused: torch.ones(1) for unused in extra}, codes.float() * spread


def fp8_stack(stack, name, block):
    """As transformers holds FP8 experts. The codes keep the stack's own name."""
    parts = [scaled(matrix, name, torch.float8_e4m3fn, block) for matrix in stack]
    codes = torch.stack([tensors["weight"] for tensors, _ in parts])
    scales = torch.stack([torch.atleast_2d(tensors["weight_scale"]) for tensors, _ in parts])
    tensors = {"": codes, "_scale_inv": scales, "_activation_scale": torch.ones(len(stack))}
    return tensors, torch.stack([values for _, values in parts])


def _e2m1(matrix, scales, group):
    """The nearest codes, two in a byte, and the values that they stand for."""
    exponents, mantissas = torch.arange(8) // 2, torch.arange(8) % 2
    sizes = torch.where(exponents > 0, (2 + mantissas) * 2.0 ** (exponents - 2), mantissas / 2)
    spread = scales.repeat_interleave(group, 1)
    nearest = ((matrix / spread).abs()[..., None] - sizes).abs().argmin(-1)
    codes = (nearest + 8 * (matrix < 0)).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, sizes[nearest] * matrix.sign() * spread


def nvfp4(matrix, name, modelopt=False):
    peaks = matrix.abs().unflatten(1, (-1, 16)).amax(2)
    unit = peaks.max() / (6 * 448)
    scales = (peaks / 6 / unit).to(torch.float8_e4m3fn)
    codes, values = _e2m1(matrix, scales.float() * unit, 16)
    if modelopt:
        tensors = {"weight": codes, "weight_scale_2": unit, "input_scale": torch.ones(())}
    else:
        tensors = {"weight_packed": codes, "weight_global_scale": 1 / unit[None]}
        tensors["input_global_scale"] = torch.ones(1)
    return tensors | {"weight_scale": scales}, values


def mxfp4(matrix, name):
    exponents = matrix.abs().unflatten(1, (-1, 32)).amax(2).log2().floor() - 2
    codes, values = _e2m1(matrix, exponents.exp2(), 32)
    return {"weight_packed": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, values


def gpt_oss_stack(stack, name):
    """The float stack is [experts, inputs, outputs]. transformers gives the values."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, _ = mxfp4(stack.mT.flatten(0, 1), name)
    blocks = tensors["weight_packed"].view(len(stack), stack.shape[2], -1, 16)
    scales = tensors["weight_scale"].view(blocks.shape[:3])
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert (values - stack).norm() < 0.2 * stack.norm()
    return {"_blocks": blocks, "_scales": scales}, values


def _hadamard(size):
    """Sylvester's: an entry's sign is the parity of the bits that its row and column share."""
    indices = np.arange(size)
    return torch.from_numpy((-1.0) ** np.bitwise_count(indices[:, None] & indices)).float()


def quip(matrix, name, use_rand=True, per_channel=False, factors=True):
    """Random lattice points of the right size: the values follow from the file, not `matrix`."""
    generator, tensors = _seeded(name), {}

    def transform(size, factors_key, rotation_key):
        signs = torch.ones(size)
        if factors:
            signs = torch.randn(size, generator=generator).sign() * torch.linspace(0.7, 1.3, size)
            tensors[factors_key] = signs
        power = size & -size
        rotation = torch.ones(1, 1)
        if power < size and use_rand:
            square = torch.randn(size // power, size // power, generator=generator)
            rotation = tensors[rotation_key] = torch.linalg.qr(square).Q.contiguous()
        elif power < size:
            power = 1 << size.bit_length()
        whole = torch.kron(rotation, _hadamard(power) / power**0.5)
        return signs[:, None] * whole[:size]

    after = transform(matrix.shape[0], "SV", "had_right")
    before = transform(matrix.shape[1], "SU", "had_left")
    indices = torch.randint(2**16, (after.shape[1], before.shape[1] // 8), generator=generator)
    scale = matrix.std() * (torch.linspace(0.5, 1.5, len(indices)) if per_channel else 1)
    core = quarters()[indices].flatten(1) / 4 * scale.view(-1, 1)
    tensors |= {"Qidxs": indices.to(torch.int16), "Wscale": scale, "weight": torch.zeros(())}
    return tensors, after @ core @ before.T


def _gptq(bits, group=32, sym=True, layout="v1", order=None, g_idx=True, **settings):
    settings |= {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    settings |= {"desc_act": bool(order), "checkpoint_format": {"v2": "gptq_v2"}.get(layout)}
    options = {"group": group, "sym": sym, "layout": layout, "order": order, "g_idx": g_idx}
    return settings, partial(gptq, bits=bits, **options)


def _overridden(matrix, name):
    if "k_proj" in name or ".1.mlp.up_proj" in name or ".experts.3." in name:
        return None
    if "v_proj" in name or "down_proj" in name or ".experts.1." in name:
        return gptq(matrix, name, bits=8, group=48, sym=False, g_idx=False)
    return gptq(matrix, name, bits=4)


def _compressed(layout, writer, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "int"} | weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}, writer


def _packed(bits, group, **options):
    writer = partial(packed, bits=bits, group=group, **options)
    return _compressed("pack-quantized", writer, num_bits=bits, group_size=group)


def _quip(**options):
    settings = {"quant_method": "QUiP", "codebook": "E8P12", "use_rand": True} | options
    return settings, partial(quip, **options)


def _fp4(scheme, writer, group):
    layout = f"{scheme}-pack-quantized"
    return _compressed(layout, writer, type="float", num_bits=4, group_size=group)


def _modelopt_fp8(matrix, name):
    for_cache = {"k_proj": ["k_scale", "k_bias"], "v_proj": ["v_scale"]}.get(name[-6:], [])
    return _fp8(matrix, name, block=(None, None), extra=["input_scale", *for_cache])


def _modelopt_mixed(matrix, name):
    if "attn" in name or "in_proj" in name or ".experts.1." in name:
        return _modelopt_fp8(matrix, name)
    return nvfp4(matrix, name, modelopt=True)


def _modelopt(algorithm, writer, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | settings, writer


def _auto_round(packing, writer, **settings):
    usual = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False}
    return usual | {"packing_format": packing} | settings, writer


_int8 = partial(scaled, dtype=torch.int8)
_fp8 = partial(scaled, dtype=torch.float8_e4m3fn)
_OVERRIDES = {
    r"-:.*k_proj": {},
    r"+:.*(v_proj|down_proj|experts\.1\.)": {"bits": 8, "group_size": 48, "sym": False},
}
_EXTRA_CONFIG = {
    ".*k_proj.*": {"bits": 16, "data_type": "float"},
    r".*(v_proj|down_proj|experts\.1\.).*": {"bits": 8, "group_size": 48, "sym": False},
}
_BY_LAYER = {
    "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
    "model.layers.0.mlp.up_proj": {"quant_algo": "NVFP4", "group_size": 16},
}

# Each format's `quantization_config` and writer.
FORMATS = {
    "gptq-2": _gptq(2, 16, sym=False),
    "gptq-3": _gptq(3, sym=False),
    "gptq-4": _gptq(4),
    "gptq-8": _gptq(8, sym=False),
    "gptq-3-v2": _gptq(3, layout="v2"),
    "gptq-4-v2": _gptq(4, sym=False, layout="v2"),
    "gptq-3-old": _gptq(3, layout="old-3-bit"),
    "gptq-3-old-asym": _gptq(
        3, sym=False, layout="old-3-bit", meta={"quantizer": ["gptqmodel:1.4.0"]}
    ),
    "gptq-one-group": _gptq(4, -1, g_idx=False),
    "gptq-partial-group": _gptq(4, 40, sym=False, g_idx=False),
    "gptq-act-order": _gptq(4, sym=False, order="shared"),
    "gptq-2-act-order": _gptq(2, order="shared"),
    "gptq-8-act-order": _gptq(8, order="shared"),
    "gptq-own-orders": _gptq(3, 24, order="own"),
    "gptq-overrides": (_gptq(4, dynamic=_OVERRIDES)[0], _overridden),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    "ct-w4a16": _packed(4, 64),
    "ct-w4a16-asym": _packed(4, 32, zeros="packed"),
    "ct-w4a16-old-zeros": _packed(4, 32, zeros="int8"),
    "ct-w4a16-act-order": _packed(4, 32, order=True),
    "ct-w8a16": _packed(8, -1),
    "ct-w8a8": _compressed("int-quantized", partial(_int8, block=(1, None)), num_bits=8),
    "ct-w8a8-static": _compressed(
        "int-quantized", partial(_int8, block=(None, None), extra=["input_scale"]), num_bits=8
    ),
    "ct-fp8": _compressed("float-quantized", partial(_fp8, block=(1, None)), type="float"),
    "ct-fp8-block": _compressed(
        "float-quantized", partial(_fp8, block=(16, 32)), type="float", block_structure=[16, 32]
    ),
    "fp8": ({"quant_method": "fp8"}, partial(_fp8, block=(None, None), extra=["input_scale"])),
    "fp8-block": (
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [48, 48]},
        partial(_fp8, block=(48, 48), suffix="weight_scale_inv"),
    ),
    "fp8-static": (  # Ministral 3's
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        partial(_fp8, block=(None, None), suffix="weight_scale_inv", extra=["activation_scale"]),
    ),
    "ct-nvfp4": _fp4("nvfp4", nvfp4, 16),
    "ct-mxfp4": _fp4("mxfp4", mxfp4, 32),
    "modelopt-fp8": _modelopt("FP8", _modelopt_fp8),
    "modelopt-nvfp4": _modelopt("NVFP4", partial(nvfp4, modelopt=True)),
    "modelopt-mixed": _modelopt("MIXED_PRECISION", _modelopt_mixed, quantized_layers=_BY_LAYER),
    "auto-round": _auto_round("auto_round", partial(gptq, bits=4, sym=False, layout="v2")),
    "auto-round-awq": _auto_round("auto_round:auto_awq", awq),
    "auto-round-mixed": _auto_round(
        "auto_round:auto_gptq", _overridden, sym=True, extra_config=_EXTRA_CONFIG
    ),
    "quip": _quip(),
    "quip-merged": _quip(per_channel=True, factors=False),
}
# gpt-oss's own: only the experts are quantized.
GPT_OSS = {
    "settings": {"quant_method": "mxfp4"},
    "writer": lambda *_: None,
    "stacks": gpt_oss_stack,
}
