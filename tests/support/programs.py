"""Programs that some tests need and pip can't install."""

import os
import shutil

import pytest


def program(name):
    if path := shutil.which(name):
        return path
    return missing(f"{name} is not installed")


def missing(reason):
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
