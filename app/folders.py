"""The user's folders that only the app uses. Settings and caches are in `core.user_files`."""

from __future__ import annotations

from pathlib import Path

from platformdirs import PlatformDirs, user_data_path

_OURS = PlatformDirs("tensorweld", appauthor=False)


def state_folder() -> Path:
    """The log, and unsaved work."""
    return _OURS.user_state_path


def example_folder() -> Path:
    return _OURS.user_data_path / "example"


def share_folder() -> Path:
    """On Linux, the user's counterpart of /usr/share."""
    return user_data_path()
