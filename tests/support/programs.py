"""Programs that some tests need and pip can't install."""

import os
import shutil

import pytest


def program(name):
    if path := shutil.which(name):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
