"""Which files hold a model's weights, found by name alone. No torch."""

from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from batchmill.worker.errors import ModelError
from batchmill.worker.fields import Fields
from batchmill.worker.models.config import ModelConfig

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def find_weight_files(config: ModelConfig, get: Callable[[str], Path | None]) -> list[Path]:
    """`get` gives the model's file of that name, fetching it if need be, or None."""
    for name in _candidates(config.quantization):
        if path := get(_inside_model(name)):
            return [path]
        if index := get(f"{name}.index.json"):
            return list(_shards(index, get))
    raise ModelError(
        "The model has no weights that can be read: it needs model.safetensors, "
        "pytorch_model.bin or an index of their shards. GGUF and ONNX files are not supported."
    )


def local_weight_files(folder: Path, config: ModelConfig) -> list[Path]:
    return find_weight_files(config, files_in(folder))


def files_in(folder: Path) -> Callable[[str], Path | None]:
    return lambda name: path if (path := folder / name).is_file() else None


def adapter_weight_file(get: Callable[[str], Path | None]) -> Path:
    if path := get(ADAPTER_WEIGHTS) or get("adapter_model.bin"):
        return path
    raise ModelError(
        f"The adapter has no weights: it needs {ADAPTER_WEIGHTS} or adapter_model.bin."
    )


def dense_weight_files(config: ModelConfig, get: Callable[[str], Path | None]) -> list[Path]:
    """A file for each Dense module of sentence-transformers."""
    paths = []
    for dense in config.pooling.dense if config.pooling else ():
        names = (f"{dense.folder}/{name}" for name in ("model.safetensors", "pytorch_model.bin"))
        if not (path := next(filter(None, map(get, names)), None)):
            raise ModelError(f"The model's {dense.folder} has no weights. Copy the model again.")
        paths.append(path)
    return paths


def _candidates(quantization: Fields) -> list[str]:
    stems = []
    if "model_file_base_name" in quantization:
        stems.append(quantization.text("model_file_base_name"))
    if "bits" in quantization:  # AutoGPTQ's default
        group_size = quantization.integer("group_size", -1, least=-1)
        stems.append(f"gptq_model-{quantization.integer('bits')}bit-{group_size}g")
    return [
        *(f"{stem}.safetensors" for stem in ["model", *stems]),
        *(f"{stem}.bin" for stem in ["pytorch_model", *stems]),
    ]


def _shards(index: Path, get: Callable[[str], Path | None]) -> Iterator[Path]:
    shards = Fields.read(index).section("weight_map")
    for name in sorted({_inside_model(shards.text(tensor)) for tensor in shards.values}):
        if not (path := get(name)):
            raise ModelError(
                f"{index.name} lists {name}, which the model lacks. Copy the model again."
            )
        yield path


def _inside_model(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise ModelError(f"The model names a weight file outside its folder: {name!r}.")
    return name
