import pytest

from batchmill.kernels.select import make_backend
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.engine.startup import start_engine
from testkit.models import tiny_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def start(llama):
    """Starts an engine on the CPU, and insists that it runs the kernels that were asked for."""

    def start(
        folder=llama, quantize=None, dtype=None, factory=make_backend, kv_dtype=None, **machine
    ):
        machine = MachineOptions(**{"device": "cpu", "kv_cache_mb": 4, "threads": 1} | machine)
        engine, environment = start_engine(
            folder, machine, quantize, dtype, factory, kv_dtype=kv_dtype
        )
        assert environment.fallbacks == []
        assert machine.backend in ("auto", environment.backend)
        return engine

    return start
