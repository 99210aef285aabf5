"""Where jobs live: an S3 prefix or a folder, behind one interface."""

from batchmill.jobs.errors import UsageError
from batchmill.jobs.store.base import Entry, Store, Upload, Versioned

__all__ = ["Entry", "Store", "Upload", "Versioned", "open_store"]


def open_store(address: str) -> Store:
    """`address` is s3://bucket/prefix or a folder. Nothing is contacted yet."""
    if address.startswith("s3://"):
        from batchmill.jobs.store.s3 import S3Store

        return S3Store(address)
    if "://" in address:
        raise UsageError(f"The store {address!r} must be a folder or s3://bucket/prefix.")
    from batchmill.jobs.store.folder import FolderStore

    return FolderStore(address)
