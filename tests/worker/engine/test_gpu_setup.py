"""What a GPU's start does, as far as stand-ins for `torch.cuda` can show it."""

import os
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

from batchmill.jobs.cli import flags
from batchmill.kernels.interface import UnusableDevice
from batchmill.worker.engine.model_runner import cache_size, cuda_graphs
from batchmill.worker.engine.rank_startup import group_for, keep_compiled_kernels
from batchmill.worker.engine.sampling import sampler
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.engine.startup import start_engine
from batchmill.worker.layers.block import StateKind
from batchmill.worker.loader.load import load_model
from testkit.generations import bits, varied_generations
from testkit.sabotage import before_attention
from testkit.waiting import forbid_waiting

GPU = torch.device("cuda", 0)
GB = 1 << 30


@pytest.fixture
def cuda(monkeypatch):
    """Replaces functions of torch.cuda by ones with the same signatures."""

    def replace(**results):
        for name, result in results.items():
            stand_in = create_autospec(getattr(torch.cuda, name), return_value=result)
            monkeypatch.setattr(torch.cuda, name, stand_in)

    return replace


@pytest.mark.parametrize("with_graphs", [False, True])
def test_a_step_is_launched_without_waiting_for_the_device(start, with_graphs):
    generations = varied_generations(output_tokens=6)
    engine = start(graphs=with_graphs, overlap=True)
    forbid_waiting(engine, torch.device("cpu"))
    assert bits(engine.generate(generations)) == bits(start().generate(generations))


@pytest.mark.parametrize(
    "read", [torch.Tensor.tolist, lambda logits: bool(logits.any()), lambda x: x[0, x[0] > 0]]
)
def test_a_wait_inside_a_step_would_be_noticed(start, monkeypatch, read):
    monkeypatch.setattr(sampler.LogitsEditor, "edit_logits", lambda _, logits, rows: read(logits))
    forbid_waiting(engine := start(), torch.device("cpu"))
    with pytest.raises(RuntimeError, match="synchronizing"):
        engine.generate(varied_generations(output_tokens=6))


def test_a_failed_capture_falls_back_with_a_warning(start, llama, monkeypatch, caplog):
    def refuse(steps, device):
        raise RuntimeError("operation not permitted when stream is capturing\nand more")

    generations = varied_generations(output_tokens=6)
    expected = bits(start().generate(generations))
    monkeypatch.setattr(cuda_graphs, "record", refuse)
    assert bits(start(graphs=True).generate(generations)) == expected
    assert "graphs are off" in caplog.text and "stream is capturing)" in caplog.text
    _, environment = start_engine(llama, MachineOptions("cpu", kv_cache_mb=4, graphs=True))
    assert environment.warnings == ["CUDA graphs could not be captured, so decoding is slower."]


def test_a_capture_is_ended_even_if_its_step_fails(cuda):
    graph = create_autospec(torch.cuda.CUDAGraph, instance=True)
    cuda(synchronize=None, empty_cache=None, graph_pool_handle=(0, 1), stream=nullcontext())
    cuda(Stream=None, CUDAGraph=graph)
    assert cuda_graphs.record([lambda: None], GPU) == [graph.replay]
    with pytest.raises(ZeroDivisionError):
        cuda_graphs.record([lambda: 1 / 0], GPU)
    assert [call[0] for call in graph.method_calls] == ["capture_begin", "capture_end"] * 2


def test_the_pool_leaves_room_for_the_measured_peak(cuda, monkeypatch):
    cuda(empty_cache=None, reset_peak_memory_stats=None, synchronize=None)
    cuda(memory_allocated=16 * GB, max_memory_allocated=18 * GB, mem_get_info=(7 * GB, 24 * GB))
    monkeypatch.setattr(cache_size, "profile_run", create_autospec(cache_size.profile_run))
    state = SimpleNamespace(kind=StateKind.FULL, unit_bytes=GB, window=0)
    model = SimpleNamespace(device=GPU, states=[state], info=SimpleNamespace(context_length=99))
    room = cache_size.room_for_cache(model, MachineOptions(), 8192)
    cache_size.profile_run.assert_called_once_with(model, 8192)
    assert cache_size.cache_sizes(model, MachineOptions(), room, 512, 8192).blocks == 3
    assert cache_size.room_for_cache(model, MachineOptions(graphs=False), 8192) == room + GB // 2
    assert cache_size.room_for_cache(model, MachineOptions(), 2048) == room - 3 * GB // 2


def test_the_profile_run_is_a_step_of_full_size(llama):
    sizes = []
    factory = before_attention(lambda qkv, batch: sizes.append(len(qkv)))
    model = load_model(llama, factory("auto", torch.device("cpu"), torch.float32, 1))
    cache_size.profile_run(model, 700)
    assert sizes == [700, 700]


def test_ranks_take_consecutive_gpus_or_are_refused(cuda):
    cuda(device_count=4)
    assert group_for(MachineOptions("cuda:2", tensor_parallel=2), 1).device == torch.device(
        "cuda", 3
    )
    with pytest.raises(UnusableDevice, match="needs 4 GPUs from cuda:1 on; 4 found"):
        group_for(MachineOptions("cuda:1", tensor_parallel=4), 0)


def test_compiled_kernels_are_kept_in_the_cache_folder(monkeypatch, tmp_path, caplog):
    triton = pytest.importorskip("triton")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def folder_with(cache, chosen=""):
        monkeypatch.setenv("BATCHMILL_CACHE", str(cache))
        monkeypatch.setenv("TRITON_CACHE_DIR", chosen)
        keep_compiled_kernels(flags.machine()["kernel_cache"])
        return triton.knobs.cache.dir

    assert folder_with(tmp_path / "cache") == str(tmp_path / "cache/triton")
    assert folder_with(tmp_path / "cache", chosen="/elsewhere") == "/elsewhere"
    (tmp_path / "file").touch()
    assert os.access(folder_with(tmp_path / "file"), os.W_OK)
    assert "compiles the kernels anew" in caplog.text
