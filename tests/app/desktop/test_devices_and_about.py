from importlib.metadata import version

import pytest
from PySide6.QtCore import QEvent, Qt
from PySide6.QtWidgets import QApplication

from tensorweld.app.desktop import log
from tensorweld.app.desktop.about import add_about
from tensorweld.app.desktop.dialogs import AboutBox
from tensorweld.app.window.main_window import MainWindow
from tensorweld.core.engine import gpu_advice
from tests.app.window.driving import click, drop, settle


@pytest.fixture
def window(qtbot):
    made = MainWindow()
    qtbot.addWidget(made, before_close_func=lambda each: each.session.close() or each.hide())
    add_about(made)
    made.show()
    return made


@pytest.fixture
def unusable_card(monkeypatch):
    monkeypatch.setattr(gpu_advice, "find_cards", lambda: [gpu_advice.Card("RTX 4090")])
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


def test_about_shows_the_version_licences_and_advice(window, qapp, unusable_card):
    next(each for each in window.menus.help.actions() if "About" in each.text()).trigger()
    about = window.findChild(AboutBox)
    assert "Permission is hereby granted" in about.text.toPlainText()
    (numpy,) = about.components.findItems(f"numpy {version('numpy')}", Qt.MatchFlag.MatchExactly)
    about.components.setCurrentItem(numpy)
    assert "NumPy Developers" in about.text.toPlainText()
    settle(window)
    assert "RTX 4090 cannot be used" in about.words.text()
    about.copy.click()
    assert f"Tensorweld {version('tensorweld')}" in qapp.clipboard().text()


def test_about_may_be_closed_before_the_devices_are_found(window):
    next(each for each in window.menus.help.actions() if "About" in each.text()).trigger()
    window.findChild(AboutBox).close()
    QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    settle(window)
    assert window.findChild(AboutBox) is None


def test_listing_devices_explains_a_missing_card(window, unusable_card):
    window.session.devices.find()
    settle(window)
    assert "driver" in window.session.notices[0].text


def test_the_device_shows_without_moving_anything_and_the_job_is_logged(window, job):
    log.start_log()
    window.resize(1280, 720)
    settle(window)
    place = window.library_switch.pos()
    assert not window.header.device.text()
    drop(window, job.model, job.lora)
    assert window.header.device.text() == "Runs on CPU" and window.library_switch.pos() == place
    click(window, window.output_bar.start)
    (line,) = log.recent_lines(9)
    assert f"Wrote {window.session.job.recipe.output.stat().st_size} bytes" in line
