"""The embedded store's data folder: private, locked, versioned and kept off a full disk."""

import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from loopwatch_collector.store.errors import StoreError

MEBIBYTE = 2**20
# ClickHouse needs 1 MiB free to drop anything, and writes an empty part in place of each that it drops.
RESERVE_MB = 4
# chDB's own defaults are for a machine that it has to itself.
ENGINE_CONFIG = """<clickhouse>
    <max_server_memory_usage>{memory}</max_server_memory_usage>
    <mark_cache_size>33554432</mark_cache_size>
    <index_mark_cache_size>8388608</index_mark_cache_size>
    <uncompressed_cache_size>0</uncompressed_cache_size>
    <query_condition_cache_size>8388608</query_condition_cache_size>
    <background_pool_size>2</background_pool_size>
    <background_merges_mutations_concurrency_ratio>16</background_merges_mutations_concurrency_ratio>
    <merge_tree>
        <auto_statistics_types></auto_statistics_types>
        <merge_selector_base>20</merge_selector_base>
    </merge_tree>
</clickhouse>
"""


def check_versions(stored: Mapping[str, int], known: Mapping[str, int]) -> None:
    for part, version in stored.items():
        if version > known.get(part, 0):
            raise StoreError(
                f"this store was written by a newer Loopwatch ({part} format {version}, and this one knows "
                f"{known.get(part, 0)}); upgrade Loopwatch. Nothing was changed"
            )


class DataFolder:
    """The folder of an embedded store, which one process opens at a time."""

    def __init__(self, path: Path, min_free_mb: int = 256, memory_mb: int = 4096) -> None:
        self.path = path.expanduser().resolve()
        self.engine_path = self.path / "clickhouse"
        self._reserve = self.path / "reserve"
        self._min_free_mb, self._memory_mb = min_free_mb, memory_mb
        self._lock = FileLock(self.path / "lock", mode=0o600, thread_local=False)
        # By day. No other process can open the folder, so they need no table: see content_deletions.py.
        self.content_deletions: Counter[int] = Counter()

    def open(self, versions: Mapping[str, int]) -> None:
        """A folder from a newer version is refused before chDB opens it, which would already change it."""
        if "?" in str(self.path):
            raise StoreError(f"the data folder's path can't hold a '?', where chDB would cut it: {self.path}")
        marker, temporary = self.path / "format.json", self.path / "tmp"
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if marker.exists():
                check_versions(json.loads(marker.read_bytes()), versions)
            elif {entry.name for entry in self.path.iterdir()} & {"tmp", "clickhouse", "engine.xml"}:
                raise StoreError(f"{self.path} holds other files and is no Loopwatch store; choose an empty folder")
            self._lock.acquire(timeout=0)
            self.path.chmod(0o700)
            self.release_reserve_if_needed()
            _write_if_changed(marker, json.dumps(dict(versions)))
            _write_if_changed(self.path / "engine.xml", ENGINE_CONFIG.format(memory=self._memory_mb * MEBIBYTE))
            shutil.rmtree(temporary, ignore_errors=True)  # a crash leaves spans in plain files here
            temporary.mkdir()
        except Timeout:
            raise StoreError(f"the data folder {self.path} is in use by another Loopwatch process") from None
        except OSError as error:
            raise StoreError(f"can't use the data folder {self.path}: {error.strerror}") from None
        except (ValueError, AttributeError, TypeError):
            raise StoreError(f"{marker} is damaged; restore it from a backup") from None
        tempfile.tempdir = str(temporary)  # every insert passes through a temporary file

    def close(self) -> None:
        if self._lock.is_locked:
            tempfile.tempdir = None
            self._lock.release()

    def engine_options(self) -> dict[str, str]:
        # Naming a config file also keeps chDB from loading a config.xml in the working folder.
        return {"config-file": str(self.path / "engine.xml"), "tmp_path": str(self.path / "tmp" / "engine")}

    def free_mb(self) -> int:
        return shutil.disk_usage(self.path).free // MEBIBYTE

    def require_space(self, floor_mb: int | None = None) -> None:
        floor_mb = self._min_free_mb if floor_mb is None else floor_mb
        try:
            free = self.free_mb()
        except OSError as error:
            raise StoreError(f"can't use the data folder: {error.strerror}") from None
        if free < floor_mb:
            raise StoreError(f"the disk has {free} MB free, under the floor of {floor_mb} MB")

    def keep_reserve(self) -> None:
        """Holds on to the room that dropping old days takes, should something else fill the disk."""
        with suppress(OSError):
            if not self._reserve.exists() or self._reserve.stat().st_size < RESERVE_MB * MEBIBYTE:
                self._reserve.write_bytes(bytes(RESERVE_MB * MEBIBYTE))

    def release_reserve_if_needed(self) -> None:
        with suppress(OSError):
            if self.free_mb() < RESERVE_MB:
                self._reserve.unlink()


def _write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        draft = path.with_suffix(".new")
        with draft.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
