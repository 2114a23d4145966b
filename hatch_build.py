"""Stops `pip install` on the wrong Python with the reason, which pip's own check does not give."""

import os
import platform
import sys

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

WRONG_PYTHON = f"""
orchestrate needs Python 3.14, and this is {platform.python_version()}.
Ray, which runs the trials, has no build for a later Python yet.

Run `make install` in a clone, or let uv fetch Python 3.14:

    pip install uv
    uv tool install --python 3.14 --compile-bytecode THE_SAME_PATH_OR_URL
"""


class PythonCheck(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, object]) -> None:
        # Only pip sets this variable. Other tools may build the wheel with any Python.
        if "PIP_BUILD_TRACKER" in os.environ and sys.version_info[:2] != (3, 14):
            sys.exit(WRONG_PYTHON)
