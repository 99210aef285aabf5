"""What earlier releases left on disk. tests/upgrade/record_release.py makes each archive."""

import tarfile

from testkit.needs import ROOT

_FOLDER = ROOT / "tests/upgrade/releases"
RELEASES = sorted(path.name.removesuffix(".tar.gz") for path in _FOLDER.glob("*.tar.gz"))


def unpack(release, folder):
    with tarfile.open(_FOLDER / f"{release}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
