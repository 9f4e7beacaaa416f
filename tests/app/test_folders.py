import os

import pytest
from platformdirs import macos, unix, windows

from tensorweld.app import folders
from tensorweld.app.desktop.log import log_file
from tensorweld.core import user_files


def test_every_folder_is_the_tests_own(own_home):
    places = (
        user_files.config_folder,
        user_files.cache_folder,
        folders.state_folder,
        folders.example_folder,
        folders.share_folder,
        log_file,
    )
    assert all(place().is_relative_to(own_home) for place in places)


@pytest.mark.skipif(os.name == "nt", reason="the test above covers Windows there")
@pytest.mark.parametrize("system", [unix.Unix, macos.MacOS, windows.Windows])
@pytest.mark.parametrize("kind", ["config", "cache", "state", "data"])
def test_the_other_systems_folders_would_be_too(own_home, monkeypatch, system, kind):
    variable = "WIN_PD_OVERRIDE_LOCAL_APPDATA"
    monkeypatch.setenv(variable, f"C:{os.environ[variable]}")  # Windows wants a drive
    assert str(own_home) in getattr(system("tensorweld", appauthor=False), f"user_{kind}_dir")
