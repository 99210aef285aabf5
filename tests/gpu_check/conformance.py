"""The kernels' own tests, on this device."""

import pytest

from testkit.needs import ROOT

OPTIONS = ["-q", "--tb=short", "-p", "no:cacheprovider"]


class Shard:
    """A pytest plugin. Compiling takes most of these tests' time, so several cores share them."""

    def __init__(self, index, count):
        self.index, self.count = index, count

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        start, end = (len(items) * edge // self.count for edge in (self.index, self.index + 1))
        items[:] = items[start:end]


def run(part, kernel, dtype, shard=(0, 1)):
    tests = [str(ROOT / f"tests/kernels/test_{kernel}.py"), "-k", f"triton-{dtype}"]
    assert pytest.main([*OPTIONS, *tests], [Shard(*shard)]) == 0


def eight_bit(part):
    assert pytest.main([*OPTIONS, str(ROOT / "tests/kernels/gpu/test_eight_bit.py")]) == 0
