"""What a job fixes of a model: its revision, and its base's if it has one."""

from typing import NamedTuple


class Pin(NamedTuple):
    """As text it is `REVISION` or `REVISION+BASE@REVISION`, so that one write fixes both."""

    revision: str
    base: str = ""  # as workers load it
    base_revision: str = ""

    @staticmethod
    def parse(text: str) -> "Pin":
        revision, _, rest = text.partition("+")
        base, _, base_revision = rest.rpartition("@")
        return Pin(revision, base, base_revision) if base else Pin(text)

    def __str__(self) -> str:
        return f"{self.revision}+{self.base}@{self.base_revision}" if self.base else self.revision
