"""Why a model does not load. Whose fault it is decides whether its lines fail or wait."""


class ModelError(Exception):
    """The model's own fault: its lines fail with `code`."""

    code = "model_load_failed"


class ModelNotFound(ModelError):
    """There is no such model or revision, or this worker may not read it."""

    code = "model_not_found"


class ModelUnavailable(Exception):
    """Not the model's fault (an outage, a full disk, too small a worker): its lines wait."""


class DiskFull(ModelUnavailable):
    """A download does not fit, even without the cached models that nobody uses."""


class UnusableMachine(ModelUnavailable):
    """The machine options cannot work here, so waiting on this worker will not help."""


class ImpossibleSplit(ModelUnavailable):
    """This worker's --tensor-parallel does not suit the model, which another worker may run."""


def unsupported(what: str) -> ModelError:
    return ModelError(f"{what} is not supported. docs/models.md lists the formats that are.")
