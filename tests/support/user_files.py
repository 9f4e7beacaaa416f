"""A fixture for tests that write caches or settings."""

import pytest

from tensorweld.core import user_files


@pytest.fixture(autouse=True)
def own_user_folders(tmp_path_factory, monkeypatch):
    for kind in ("cache", "config"):
        folder = tmp_path_factory.mktemp(kind)
        monkeypatch.setattr(user_files, f"user_{kind}_path", lambda *_, to=folder, **__: to)
