"""Unpacks a compressed file as it is read, and names the archives that must be unpacked first."""

import gzip
import io
import re
import sys
import zlib
from typing import Any

from loopwatch_collector.otlp.batch import MalformedRequest

GZIP, ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
ARCHIVES = {
    "a zip archive": re.compile(rb"PK\x03\x04"),
    "a tar archive": re.compile(rb"(?s).{257}ustar[\0 ]"),
    "packed with bzip2": re.compile(rb"BZh\d1AY"),
    "packed with xz": re.compile(rb"\xfd7zXZ"),
}


class Unpacked(io.RawIOBase):
    """A file's bytes, up to any damage in its compression. So a download that was cut short gives what it has."""

    def __init__(self, file: io.BufferedReader) -> None:
        self.damage = ""
        self._source: Any = file
        self._errors: tuple[type[Exception], ...] = ()
        if (start := file.peek(len(ZSTD))).startswith(GZIP):
            self._source, self._name = gzip.GzipFile(fileobj=file), "gzip"
            self._errors = gzip.BadGzipFile, EOFError, zlib.error
        elif start.startswith(ZSTD):
            zstd = _zstd()
            self._source, self._name, self._errors = zstd.ZstdFile(file), "zstd", (zstd.ZstdError, EOFError)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Fills the buffer if it can, since a file's form is told from one read."""
        view, size = memoryview(buffer), 0
        try:
            while size < len(view) and not self.damage and (more := self._source.readinto1(view[size:])):
                size += more
        except self._errors as error:
            self.damage = f"not valid {self._name}: {error}"
        return size


def kind_of_archive(start: bytes) -> str | None:
    return next((kind for kind, sign in ARCHIVES.items() if sign.match(start)), None)


def _zstd() -> Any:
    try:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
    except ImportError:
        raise MalformedRequest("packed with zstd; unpack it, or run: pip install backports.zstd") from None
    return zstd
