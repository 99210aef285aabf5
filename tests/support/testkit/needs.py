"""Things that a test may need and a machine may lack."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def missing(reason):
    """Skip for want of something that `make test` installs. Under CI, fail."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def shared(relative):
    """A path among the outside fixtures, which only some checkouts have beside them."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"{relative} is not beside this checkout")
    return path
