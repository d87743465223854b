"""Says where shardwise keeps files between runs. `SHARDWISE_HOME` moves all of them."""

import os
from pathlib import Path


def config_folder() -> Path:
    """Return the folder that holds users' own devices and the calibrations."""
    if home := os.environ.get("SHARDWISE_HOME"):
        return Path(home).expanduser()
    from platformdirs import user_config_path

    return user_config_path("shardwise")


def cache_folder() -> Path:
    """Return the folder for what can be made again: tokenized data and converted weights."""
    if home := os.environ.get("SHARDWISE_HOME"):
        return Path(home).expanduser() / "cache"
    from platformdirs import user_cache_path

    return user_cache_path("shardwise")
