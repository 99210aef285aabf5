"""From a model's folder to kernels, a matrix at a time, so that little memory is needed twice."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from batchmill.kernels.host import free_memory
from batchmill.kernels.interface import Backend
from batchmill.worker.checkpoint.adapter import apply_adapter
from batchmill.worker.checkpoint.reader import Checkpoint
from batchmill.worker.errors import ModelUnavailable
from batchmill.worker.layers.encoder import EncoderModel
from batchmill.worker.layers.model import Model
from batchmill.worker.layers.parallel import SINGLE_RANK, Rank
from batchmill.worker.layers.rope import rotary_table
from batchmill.worker.loader.build import build_model
from batchmill.worker.loader.build_encoder import build_encoder
from batchmill.worker.models.adapter import ADAPTER_LINK
from batchmill.worker.models.config import ModelConfig, read_config
from batchmill.worker.models.split import check_split


def load_model(
    folder: Path,
    backend: Backend,
    quantize: str | None = None,
    rank: Rank = SINGLE_RANK,
    kv_dtype: str | None = None,
) -> Model:
    """Load one rank's part of the model, without the other ranks. The options are a job's."""
    config = read_config(folder)
    check_split(config.decoder, rank.count)
    rotary = partial(rotary_table, positions=config.context_length, device=backend.device)
    with _reading(folder, config, backend, quantize, rank.count) as checkpoint:
        return build_model(config, checkpoint, backend, rank, cache(rotary), kv_dtype == "int8")


def load_encoder(folder: Path, backend: Backend, quantize: str | None = None) -> EncoderModel:
    config = read_config(folder)
    with _reading(folder, config, backend, quantize) as checkpoint:
        return build_encoder(folder, config, checkpoint, backend)


@contextmanager
def _reading(
    folder: Path, config: ModelConfig, backend: Backend, quantize: str | None, ranks: int = 1
) -> Iterator[Checkpoint]:
    try:
        checkpoint = Checkpoint(folder, config, backend.device, quantize)
        if (adapter := folder / ADAPTER_LINK).is_symlink():
            apply_adapter(checkpoint.tensors, adapter, config.decoder, backend.dtype)
        if backend.device.type == "cpu":
            _check_fits(checkpoint.layer_bytes() // ranks)
        yield checkpoint
    except OSError as error:
        raise ModelUnavailable(f"Cannot read the model's weights: {error}.") from error
    checkpoint.check_all_used()


def _check_fits(weight_bytes: int) -> None:
    """Running out instead would get the process killed, and in a container its neighbours too."""
    if weight_bytes > (free := free_memory()):
        raise ModelUnavailable(
            f"The model's weights need at least {weight_bytes >> 20} MB, and this worker has "
            f"{free >> 20} MB free. Use a larger worker, or --quantize."
        )
