import pytest
import torch

from batchmill.kernels.select import choose_device, make_backend
from testkit.needs import missing


def _backend(name):
    device = choose_device("auto" if name == "triton" else "cpu")
    backend = make_backend(name, device, torch.float32)
    if backend.name != name:
        missing(f"the {name} kernels cannot run here")
    return backend


@pytest.fixture
def reference():
    return _backend("reference")


@pytest.fixture
def cpu():
    return _backend("cpu")


@pytest.fixture
def triton():
    return _backend("triton")


@pytest.fixture(params=["cpu", pytest.param("triton", marks=pytest.mark.slow)])
def backend(request):
    """Triton's interpreter takes seconds a model, so by default it runs only a chosen few."""
    return _backend(request.param)
