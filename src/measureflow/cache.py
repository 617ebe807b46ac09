"""Where compiled code is kept between processes."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("MEASUREFLOW_CACHE") or platformdirs.user_cache_path("measureflow"))
