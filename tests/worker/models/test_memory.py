import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from batchmill.worker.errors import ModelUnavailable
from batchmill.worker.loader.load import load_model
from testkit.models import tiny_model

# A tiny model goes first, so that the code which loading runs is in memory already.
MEASURE = r"""
import re, sys, torch
from pathlib import Path
from batchmill.kernels.select import make_backend
from batchmill.worker.loader.load import load_model

def status(field):
    return 1024 * int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1])

backend = make_backend("cpu", torch.device("cpu"), torch.bfloat16)
load_model(Path(sys.argv[1]), backend, *sys.argv[3:])
before = status("VmRSS")
model = load_model(Path(sys.argv[2]), backend, *sys.argv[3:])
print(status("VmHWM") - before)
"""
SIZES = {"hidden_size": 512, "num_hidden_layers": 16, "vocab_size": 8192}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("family", "inner", "quantize", "pickled"),
    [("llama", 2048, ["int8"], False), ("granitemoe", 512, [], False), ("llama", 2048, [], True)],
)
def test_loading_peaks_under_1_3_times_the_weights_plus_the_largest_tensor(
    tmp_path, family, inner, quantize, pickled
):
    small = tiny_model(tmp_path / "small", family, torch_dtype="bfloat16")
    large = tiny_model(tmp_path, family, torch_dtype="bfloat16", intermediate_size=inner, **SIZES)
    tensors = load_file(large / "model.safetensors")
    if pickled:
        torch.save(tensors, large / "pytorch_model.bin")
        (large / "model.safetensors").unlink()
    final = sum(
        tensor.numel() if quantize and "embed" not in name else tensor.nbytes
        for name, tensor in tensors.items()
    )
    largest = max(tensor.nbytes for tensor in tensors.values())
    command = [sys.executable, "-P", "-c", MEASURE, small, large, *quantize]
    peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert 0.9 * final < peak < 1.3 * final + largest


def test_a_worker_too_small_for_the_model_says_so(tmp_path, reference, monkeypatch):
    folder = tiny_model(tmp_path)
    monkeypatch.setattr("batchmill.worker.loader.load.free_memory", lambda: 200_000)
    with pytest.raises(ModelUnavailable, match="larger worker"):
        load_model(folder, reference)
    assert load_model(folder, reference, "int8").quantization == "int8"
