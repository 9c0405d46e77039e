"""A disk that is as full as a test says."""

import shutil
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def disk_with_free(stores, free_bytes):
    """`free_bytes` is asked each time, so that deleting can make room."""
    real = shutil.disk_usage
    try:
        with patch.object(shutil, "disk_usage", lambda path: real(path)._replace(free=int(free_bytes()))):
            stores.upkeep.guard_disk()
            yield
    finally:
        stores.upkeep.guard_disk()
