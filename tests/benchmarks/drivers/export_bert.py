"""Write a BERT checkpoint as ONNX Runtime's fused operators, and quantize it dynamically to int8.

The graph is built directly, since that runtime's optimizer misses patterns of newer exporters.
"""

import json
import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from safetensors.numpy import load_file

CONTRIB = "com.microsoft"


def fused_graph(folder, fuses_attention):
    """Without `fuses_attention`, Q, K and V are plain matmuls, which some processors run faster."""
    config = json.loads((folder / "config.json").read_text())
    tensors, nodes, constants = load_file(folder / "model.safetensors"), [], []
    eps, heads = {"epsilon": config["layer_norm_eps"]}, {"num_heads": config["num_attention_heads"]}

    def constant(*names, transposed=False):
        array = np.concatenate([tensors[name] for name in names])
        constants.append(numpy_helper.from_array(array.T if transposed else array, names[0]))
        return names[0]

    def node(kind, *inputs, domain=CONTRIB, **attributes):
        name = f"{kind}_{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [name], name, domain=domain, **attributes))
        return name

    def matmul(x, module):
        return node("MatMul", x, constant(f"{module}.weight", transposed=True), domain="")

    def norm(module):
        return (constant(f"{module}.LayerNorm.{part}") for part in ("weight", "bias"))

    def add_and_norm(x, y, module):
        inputs = matmul(y, f"{module}.dense"), x, *norm(module), constant(f"{module}.dense.bias")
        return node("SkipLayerNormalization", *inputs, **eps)

    kinds = ("word", "position", "token_type")
    tables = (constant(f"embeddings.{kind}_embeddings.weight") for kind in kinds)
    x = node("EmbedLayerNormalization", "tokens", "types", *tables, *norm("embeddings"), **eps)
    nodes[-1].output.append("mask_index")  # unused, but required
    for layer in (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"])):
        qkv = [f"{layer}.attention.self.{part}" for part in ("query", "key", "value")]
        bias = constant(*(f"{part}.bias" for part in qkv))
        if fuses_attention:
            weight = constant(*(f"{part}.weight" for part in qkv), transposed=True)
            mixed = node("Attention", x, weight, bias, "lengths", **heads)
        else:
            projected = [matmul(x, part) for part in qkv]
            mixed = node("MultiHeadAttention", *projected, bias, "lengths", **heads)
        x = add_and_norm(x, mixed, f"{layer}.attention.output")
        up = f"{layer}.intermediate.dense"
        x = add_and_norm(
            x, node("BiasGelu", matmul(x, up), constant(f"{up}.bias")), f"{layer}.output"
        )

    shapes = {"tokens": ["batch", "length"], "types": ["batch", "length"], "lengths": ["batch"]}
    inputs = [helper.make_tensor_value_info(n, TensorProto.INT32, s) for n, s in shapes.items()]
    output = helper.make_tensor_value_info(x, TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "bert", inputs, [output], constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(CONTRIB, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def main():
    source, target = map(Path, sys.argv[1:])
    target.mkdir()
    for name, fuses_attention in (("QAttention", True), ("MultiHeadAttention", False)):
        quantize_dynamic(
            fused_graph(source, fuses_attention),
            target / f"{name}.onnx",
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            extra_options={"DefaultTensorType": TensorProto.FLOAT},
        )


if __name__ == "__main__":
    main()
