"""Running trials on workers and nodes. It uses Ray, and never Optuna.

Ray reads the switches below when it is imported, so they are set before any module here can import it.
"""

import logging
import os
import warnings

os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Despite its name, this is the switch for loopback-only.
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
)
# In a notebook, importing Ray would ask twice for widgets that nothing here shows.
logging.getLogger("ray.widgets.util").setLevel(logging.WARNING)
warnings.filterwarnings("ignore", "IProgress not found")
