from importlib.metadata import version

import pytest
from PySide6.QtCore import Qt

from tensorweld.app.desktop import log
from tensorweld.app.desktop.additions import Additions
from tensorweld.app.desktop.dialogs import AboutBox
from tensorweld.app.window.main_window import MainWindow
from tensorweld.core.engine import gpu_advice

_PATIENCE = 60_000


@pytest.fixture
def window(qtbot):
    made = MainWindow()
    qtbot.addWidget(made, before_close_func=lambda each: each.session.close() or each.hide())
    made.additions = Additions(made)
    made.show()
    return made


@pytest.fixture
def unusable_card(monkeypatch):
    monkeypatch.setattr(gpu_advice, "find_cards", lambda: [gpu_advice.Card("RTX 4090")])
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


def test_about_shows_the_version_licences_and_advice(window, qtbot, qapp, unusable_card):
    next(each for each in window.menus.help.actions() if "About" in each.text()).trigger()
    about = window.findChild(AboutBox)
    assert "Permission is hereby granted" in about.text.toPlainText()
    (numpy,) = about.components.findItems(f"numpy {version('numpy')}", Qt.MatchFlag.MatchExactly)
    about.components.setCurrentItem(numpy)
    assert "NumPy Developers" in about.text.toPlainText()
    qtbot.waitUntil(lambda: "RTX 4090 cannot be used" in about.words.text(), timeout=_PATIENCE)
    about.copy.click()
    assert f"Tensorweld {version('tensorweld')}" in qapp.clipboard().text()


def test_listing_devices_explains_a_missing_card(window, qtbot, unusable_card):
    window.session.find_devices()
    qtbot.waitUntil(lambda: bool(window.session.notices), timeout=_PATIENCE)
    assert "driver" in window.session.notices[0].text


def test_the_device_shows_before_a_job_and_the_job_is_logged(window, qtbot, job):
    log.start_log()
    assert not window.additions.device.isVisible()
    window.session.open([job.model, job.lora])
    qtbot.waitUntil(window.additions.device.isVisible, timeout=_PATIENCE)
    assert window.additions.device.text() == "Runs on CPU"
    window.session.start()
    qtbot.waitUntil(lambda: not window.session.is_running, timeout=_PATIENCE)
    (line,) = log.recent_lines(9)
    assert f"Wrote {window.session.job.recipe.output.stat().st_size} bytes" in line
