import importlib
import os

import pytest


def require(module):
    """In CI, a missing optional dependency fails the test instead of skipping it."""
    if os.environ.get("CI"):
        return importlib.import_module(module)
    return pytest.importorskip(module, exc_type=ImportError)
