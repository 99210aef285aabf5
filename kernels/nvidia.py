"""Signs of an NVIDIA GPU that show even when its driver does not work."""

import os
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")

_DRIVER_FILES = ("dev/nvidia[0-9]*", "proc/driver/nvidia/gpus/*", "usr/lib/wsl/lib/libcuda.so.1")
_PCI_VENDOR = "0x10de"
_PCI_DISPLAY_CLASS = "0x03"  # NVIDIA also makes bridges and sound devices


def sign_of_gpu() -> str | None:
    """The file that shows a GPU. A GPU that the user has hidden does not count."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    for pattern in _DRIVER_FILES:
        with suppress(OSError):
            if found := sorted(ROOT.glob(pattern)):
                return f"/{found[0].relative_to(ROOT)}"
    with suppress(OSError):
        for card in sorted((ROOT / "sys/bus/pci/devices").iterdir()):
            is_nvidia = (card / "vendor").read_text().strip() == _PCI_VENDOR
            if is_nvidia and (card / "class").read_text().startswith(_PCI_DISPLAY_CLASS):
                return f"/{card.relative_to(ROOT)}"
    return None
