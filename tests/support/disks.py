"""Fakes the free space on the store's disk."""

import shutil
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def disk_with_free(stores, free_bytes):
    """`free_bytes` is called at each check, so that deleting data can free space."""
    real = shutil.disk_usage
    try:
        with patch.object(shutil, "disk_usage", lambda path: real(path)._replace(free=int(free_bytes()))):
            stores.upkeep.guard_disk()
            yield
    finally:
        stores.upkeep.guard_disk()
