"""How a checkpoint stores its quantized matrices, as plain data. A `name` is for provenance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

GPTQ_BITS = (2, 3, 4, 8)
PACKED_BITS = (4, 8, 2)  # of compressed-tensors' integers
NVFP4_GROUP, MXFP4_GROUP = 16, 32


class Rule(NamedTuple):
    """A group size that the settings give to some modules. The first that matches wins."""

    size: int
    pattern: str = ""  # a regular expression for the start of a module's name


@dataclass(frozen=True)
class GptqLayout:
    name: str
    version: str  # gptq or gptq_v2
    bits: int  # of most layers
    group_sizes: Sequence[Rule]
    symmetric: bool
    maybe_old_3_bit: bool = False
    # The setting that states the version, and its values for gptq and gptq_v2.
    version_setting: tuple[str, str, str] = "checkpoint_format", "gptq", "gptq_v2"


@dataclass(frozen=True)
class AwqLayout:
    name: str
    group_sizes: Sequence[Rule]


@dataclass(frozen=True)
class QuipLayout:
    name: str
    stored_rotations: bool


@dataclass(frozen=True)
class ScaledLayout:
    """Signed codes [N, K], and a scale for each block of so many outputs and inputs."""

    name: str
    heights: Sequence[Rule] = ()
    widths: Sequence[Rule] = ()


Layout = GptqLayout | AwqLayout | QuipLayout | ScaledLayout
