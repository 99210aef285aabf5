import runpy

import setuptools

from testkit.needs import ROOT


def test_every_source_folder_is_a_listed_package(monkeypatch):
    settings = {}
    monkeypatch.setattr(setuptools, "setup", settings.update)
    monkeypatch.chdir(ROOT)
    runpy.run_path("setup.py")
    folders = {
        ".".join(["batchmill", *path.parent.relative_to(ROOT).parts])
        for top in ("jobs", "kernels", "worker")
        for path in (ROOT / top).rglob("*.py")
    }
    assert set(settings["packages"]) == folders
