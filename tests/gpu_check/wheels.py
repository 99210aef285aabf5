"""`make gpu-wheels`: gathers what the check needs on a host with only torch, Triton and NumPy."""

import argparse
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from check import ROOT, WORK

MOST_BYTES = 40 << 20
ON_THE_HOST = {"numpy", "torch", "triton"}
# Only a fleet, the server, evaluations and tables use these.
UNUSED = {"boto3", "celery", "fastapi", "kombu", "redis", "scipy", "starlette", "uvicorn"}
UNUSED |= {"pyarrow"}
FOR_THE_CHECK = ["pytest", "transformers>=5"]
GLIBC = 31  # 2.31, as in Ubuntu 20.04: llguidance has no wheel for an older one
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, GLIBC + 1))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=WORK, help="as for the check")
    parser.add_argument("--python", default="3.12", help="the host's version")
    options = parser.parse_args()
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needs = [need for need in needs if re.match(r"[\w-]+", need)[0] not in ON_THE_HOST | UNUSED]

    folder = options.work / "wheels"
    shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
    command += ["--only-binary=:all:", f"--python-version={options.python}", f"--dest={folder}"]
    command += [f"--platform={platform}" for platform in PLATFORMS]
    subprocess.run([*command, *needs, *FOR_THE_CHECK], check=True)
    for name in ON_THE_HOST:
        for wheel in folder.glob(f"{name}-*"):
            wheel.unlink()

    sizes = [wheel.stat().st_size for wheel in folder.iterdir()]
    print(f"{folder} holds {len(sizes)} wheels, of {sum(sizes) / 2**20:.1f} MiB.")
    if sum(sizes) > MOST_BYTES:
        sys.exit(f"That is more than {MOST_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()
