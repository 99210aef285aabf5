"""What `auto` falls back to, on machines that stand-ins describe."""

import sys

import pytest
import torch

from batchmill.kernels import nvidia
from batchmill.kernels.interface import UnusableDevice
from batchmill.kernels.select import backend_fallback, choose_device, device_fallback, make_backend

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
CARD = "sys/bus/pci/devices/0000:00:1e.0"


@pytest.fixture
def machine_with(tmp_path, monkeypatch):
    """Makes a machine that has these files, and on which torch finds no GPU."""
    monkeypatch.setattr(nvidia, "ROOT", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("files", "sign"),
    [
        ({}, None),
        ({"dev/nvidia3": ""}, "/dev/nvidia3"),
        ({"proc/driver/nvidia/gpus/0/information": ""}, "/proc/driver/nvidia/gpus/0"),
        ({f"{CARD}/vendor": "0x10de\n", f"{CARD}/class": "0x030200\n"}, f"/{CARD}"),
        ({f"{CARD}/vendor": "0x10de\n", f"{CARD}/class": "0x060400\n"}, None),
        ({f"{CARD}/vendor": "0x1d0f\n", f"{CARD}/class": "0x030000\n"}, None),
    ],
)
def test_the_cpu_is_unexpected_only_beside_an_nvidia_gpu(machine_with, files, sign):
    machine_with(files)
    assert choose_device("auto") == CPU
    fallback = device_fallback("auto", "auto")
    assert f"({sign})" in fallback.warning if sign else fallback is None


def test_a_cpu_that_was_asked_for_is_no_fallback(machine_with, monkeypatch):
    machine_with({"dev/nvidia0": ""})
    assert device_fallback("auto", "reference")
    assert device_fallback("cpu", "auto") is None and device_fallback("auto", "cpu") is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device_fallback("auto", "auto") is None


def test_a_gpu_that_works_is_no_fallback(machine_with, monkeypatch):
    machine_with({"dev/nvidia0": ""})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert device_fallback("auto", "auto") is None


def test_an_old_driver_is_named_although_torch_counts_its_gpu(machine_with, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver is too old (found version 12080). Please update.")

    machine_with({"dev/nvidia0": ""})
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    why = "(it is built for CUDA 13.0: The NVIDIA driver is too old (found version 12080))"
    assert device_fallback("auto", "auto").cause.endswith(why)
    with pytest.raises(UnusableDevice, match="driver is too old"):
        choose_device("cuda")


def test_an_old_gpu_gets_the_reference_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert backend_fallback("auto", GPU) is None
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert backend_fallback("reference", GPU) is None
    assert make_backend("auto", GPU, torch.float16).name == "reference"
    assert "cuda:0 has compute capability 7.5" in caplog.text


def test_missing_c_kernels_get_the_reference_with_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "batchmill.kernels.cpu", None)
    assert backend_fallback("reference", CPU) is None
    assert make_backend("auto", CPU, torch.float32).name == "reference"
    assert "C kernels are not built" in caplog.text
