import tempfile

import pytest

from tensorweld.app.desktop import log


@pytest.fixture(autouse=True)
def private_desktop(own_home, tmp_path, monkeypatch):
    """No test meets the user's own window, log or launcher."""
    monkeypatch.setattr(log.log, "handlers", [])
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "share"))
    monkeypatch.setenv("SESSIONNAME", str(tmp_path))
    with tempfile.TemporaryDirectory() as short:  # a socket's path holds about 100 bytes
        monkeypatch.setenv("XDG_RUNTIME_DIR", short)
        yield
    for handler in log.log.handlers:
        handler.close()
