"""Maps the three source folders under `batchmill`."""

from setuptools import find_packages, setup

FOLDERS = ["kernels", "worker", "jobs"]

setup(
    package_dir={f"batchmill.{folder}": folder for folder in FOLDERS},
    packages=[
        f"batchmill.{package}"
        for package in find_packages(include=[*FOLDERS, *(f"{folder}.*" for folder in FOLDERS)])
    ],
    package_data={"": ["py.typed", "*.json", "*.html", "*.css", "*.jinja"]},
)
