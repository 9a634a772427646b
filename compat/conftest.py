"""Tests against other packages, each installed in a virtual environment of its own."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))  # for bench and compat

from compat.levels import pytest_addoption, pytest_configure  # noqa: F401
