"""What an engine refuses with --no-fallback, and what it reports without."""

import sys

import pytest

from batchmill.worker.engine import rank_startup
from batchmill.worker.engine.settings import FallbackRefused, MachineOptions
from batchmill.worker.engine.startup import start_engine
from batchmill.worker.serving.engine_server import EngineServer
from batchmill.worker.serving.interface import PinnedModel
from testkit import sabotage
from testkit.models import tiny_model

STRICT = MachineOptions("cpu", threads=1, kv_cache_mb=4, no_fallback=True)

# An engine whose attention does not compile on the further ranks.
WRONG_FOLLOWER = f"""
import sys
sys.path.insert(0, {sabotage.__file__.rsplit("/", 2)[0]!r})
from batchmill.worker.engine import process
from testkit.sabotage import overriding
follow, wrong = process.run_follower, overriding(attention=lambda *_: 1 / 0)
process.run_follower = lambda order, link, _: follow(order, link, wrong)
process.main()
"""


def uncompilable(backend, *arguments):
    raise RuntimeError("no such instruction")


@pytest.mark.parametrize("kind", ["linear", "attention", "mixer", "grouped_linear", "sampler"])
def test_the_first_wrong_kernel_is_refused_before_the_model_has_loaded(tmp_path, monkeypatch, kind):
    loaded, load = [], rank_startup.load_model
    monkeypatch.setattr(rank_startup, "load_model", lambda *given: loaded.append(load(*given)))
    factory = sabotage.overriding(**{kind: uncompilable})
    reason = rf"kernel '{kind} [^']*' \(RuntimeError: no such instruction\) .* --no-fallback"
    with pytest.raises(FallbackRefused, match=reason):
        start_engine(tiny_model(tmp_path, "mixtral"), STRICT, backend_factory=factory)
    assert loaded == []


def test_a_replaced_back_end_is_refused_or_reported_unless_it_was_asked_for(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "batchmill.kernels.cpu", None)
    with pytest.raises(FallbackRefused, match="C kernels are not built, and --no-fallback"):
        start_engine(llama, STRICT)
    _, replaced = start_engine(llama, MachineOptions("cpu", kv_cache_mb=4))
    _, chosen = start_engine(
        llama, MachineOptions("cpu", "reference", kv_cache_mb=4, no_fallback=True)
    )
    (warning,) = replaced.warnings
    assert warning.startswith("The C kernels are not built")
    assert (chosen, chosen.warnings) == (replaced, [])


def test_sound_kernels_are_served(llama):
    _, environment = start_engine(llama, STRICT)
    assert (environment.backend, environment.fallbacks, environment.warnings) == ("cpu", [], [])


@pytest.mark.parametrize("no_fallback", [False, True])
def test_a_wrong_kernel_on_a_further_rank_counts(llama, no_fallback):
    machine = MachineOptions("cpu", tensor_parallel=2, kv_cache_mb=4, no_fallback=no_fallback)
    server = EngineServer(machine, [sys.executable, "-P", "-c", WRONG_FOLLOWER])
    model = PinnedModel(str(llama), server.pin(str(llama)))
    try:
        if no_fallback:
            with pytest.raises(FallbackRefused, match=r"Rank 1: .*'attention .*ZeroDivisionError"):
                server.load(model, give_up=lambda: False)
        else:
            (warning,) = server.load(model, give_up=lambda: False).warnings
            assert "'attention " in warning and "ZeroDivisionError" in warning
    finally:
        server.close()
