"""Imports the module that INJECT names into each of Ray's workers, as Python starts."""

import importlib
import os
import sys

if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    importlib.import_module(os.environ["INJECT"])
