"""Memory settings for a process of Loopwatch's own that handles large batches. Never for the agent's."""

import ctypes
import gc
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MEBIBYTE = 2**20


def tune_for_batches() -> None:
    # A batch makes many thousands of short-lived objects, and the collector's default pace keeps rescanning them.
    gc.freeze()
    gc.set_threshold(100_000, 10, 10)
    if platform.libc_ver()[0] == "glibc":
        # It would return each request's megabytes to the kernel, and fault them in again for the next.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 8 * MEBIBYTE)
        libc.mallopt(M_TRIM_THRESHOLD, 32 * MEBIBYTE)
