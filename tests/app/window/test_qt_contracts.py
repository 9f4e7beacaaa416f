"""What Qt documents, and expects of those who use it."""

import struct

import pytest
import torch
from PySide6.QtCore import QEvent, QPoint, Qt, QTimer
from PySide6.QtGui import QImage, QTextDocument
from PySide6.QtTest import QAbstractItemModelTester, QTest
from PySide6.QtWidgets import QApplication, QFileDialog, QLabel, QToolTip

from tensorweld.app.window.widgets.dialogs import ask_where_to_save, is_agreed
from tensorweld.app.window.widgets.thumbnails import read_thumbnail
from tests.app.window.driving import MOVE, click, command, drop, page, send_drop, settle, text_of


def as_read(window, tip):
    """The text of a tooltip as it is shown."""
    QToolTip.showText(QPoint(9, 9), tip, window)
    (label,) = (
        each
        for each in QApplication.topLevelWidgets()
        if isinstance(each, QLabel) and each.text() == tip
    )
    document = QTextDocument()
    if label.textFormat() == Qt.TextFormat.PlainText or not tip.startswith("<"):
        document.setPlainText(tip)
    else:
        document.setHtml(tip)
    QToolTip.hideText()
    return document.toPlainText()


def test_a_tooltip_shows_markup_as_it_was_written(window, flux, save):
    key = "<h1>big</h1>"
    model, lora = save("<b>model", {key: torch.ones(2)}), save("ink & wash", flux.tensors[0])
    drop(window, model, lora)
    rows, (card,) = window.key_tree.view.model(), window.stack.cards.values()
    assert as_read(window, rows.index(0, 0).data(Qt.ItemDataRole.ToolTipRole)) == key
    assert as_read(window, window.key_tree.title.toolTip()) == str(model)
    assert as_read(window, card.title.toolTip()) == str(lora)


def test_the_item_models_pass_qts_own_tester(window, flux, tmp_path, qtlog):
    drop(window, flux.model, flux.loras[0])
    click(window, window.library_switch)
    drop(window, tmp_path, onto=window.library)
    views = window.key_tree.view, window.library.panel.view, page(window, "mapping").table
    for view in views:
        assert view.model().rowCount()
        QAbstractItemModelTester(
            view.model(), QAbstractItemModelTester.FailureReportingMode.Warning
        )
    assert [each.message for each in qtlog.records if "FAIL" in each.message] == []


def test_a_drag_that_can_only_move_is_refused(window, flux, save):
    drop(window, flux.model)
    command(window, "Merge")
    for target in (window.stack, page(window, "merge").add):
        assert not send_drop(window, [flux.loras[0]], target, MOVE).isAccepted()
        settle(window)
    assert not window.session.recipe.loras and not window.session.recipe.merge


def test_enter_does_not_agree_to_a_loss(window):
    QTimer.singleShot(0, lambda: QTest.keyClick(QApplication.activeModalWidget(), Qt.Key.Key_Enter))
    assert not is_agreed(window, "Replace the earlier output?")


def test_a_save_dialog_goes_when_it_is_answered(window, tmp_path):
    QTimer.singleShot(0, lambda: QApplication.activeModalWidget().accept())
    suggestion = tmp_path / "mix.recipe.toml"
    assert ask_where_to_save(window, "Save recipe", suggestion) == suggestion
    QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    assert not window.findChildren(QFileDialog)


@pytest.mark.usefixtures("themed")
def test_a_photograph_is_turned_the_right_way_up(tmp_path):
    image, path = QImage(64, 32, QImage.Format.Format_RGB32), tmp_path / "photo.jpg"
    image.fill("white")
    for y in range(16):
        for x in range(64):
            image.setPixel(x, y, 0)
    image.save(str(path))
    upside_down = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 3, 1, 3, 0)
    segment = b"\xff\xe1" + struct.pack(">H", len(upside_down) + 2) + upside_down
    path.write_bytes(b"\xff\xd8" + segment + path.read_bytes()[2:])
    assert read_thumbnail(path).pixelColor(48, 5).lightness() > 200


def test_messages_that_do_not_fit_are_counted(window, tmp_path):
    drop(window, *(tmp_path / f"gone-{n}.safetensors" for n in range(5)))
    assert "2 more messages" in text_of(window)
