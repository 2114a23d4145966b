"""A local Ray's workers import this as they start, so that torch is loaded by the time that a trial arrives."""

import gc

gc.disable()  # Until `load_training` has frozen what the imports made.

from orchestrator.runtime.worker import load_training  # noqa: E402

load_training()
