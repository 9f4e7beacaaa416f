"""Using the window as a person does."""

import time

from PySide6.QtCore import QEvent, QMimeData, QPointF, Qt, QTimer, QUrl
from PySide6.QtGui import QDragEnterEvent, QDragMoveEvent, QDropEvent, QMouseEvent
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QComboBox, QLabel, QPushButton

LEFT, PLAIN = Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier
COPY, MOVE = Qt.DropAction.CopyAction, Qt.DropAction.MoveAction
PATIENCE = 120
"""Seconds after which something is taken to hang. No test's result depends on a shorter wait."""


def settle(window):
    """Run the event loop until no work, reply or delayed action is left.

    Delays are cut short, so the window ends in one state however fast the machine is."""
    requests, deadline, quiet = window.session.requests, time.monotonic() + PATIENCE, 0
    while quiet < 3:  # a change asks for a layout, and that for a painting
        assert time.monotonic() < deadline, "the window never settled"
        # A reply can ask for more work, which may be over before the next look.
        submitted, is_idle = requests.submitted, requests.wait(0.002)
        QApplication.processEvents()
        quiet = quiet + 1 if is_idle and requests.submitted == submitted else 0
        if quiet == 2 and _end_delays(window):
            quiet = 0


def _end_delays(window):
    timers = window.findChildren(QTimer)
    waiting = [timer for timer in timers if timer.isSingleShot() and timer.isActive()]
    for timer in waiting:
        timer.stop()
        timer.timeout.emit()
    return bool(waiting)


def send_drop(window, paths, onto=None, actions=COPY | MOVE):
    """The events go to the native window, so Qt itself finds the widget that takes them."""
    data = QMimeData()
    data.setUrls([QUrl.fromLocalFile(str(path)) for path in paths])
    target = onto or window
    point = target.mapTo(window, target.rect().center())
    for kind in (QDragEnterEvent, QDragMoveEvent, QDropEvent):
        event = kind(QPointF(point), actions, data, LEFT, PLAIN)
        QApplication.sendEvent(window.windowHandle(), event)
    event.kept = data  # the event only points to it, and a failing test prints the event
    return event


def drop(window, *paths, onto=None):
    event = send_drop(window, paths, onto)
    settle(window)
    return event


def type_into(window, box, text):
    box.setFocus()
    box.selectAll()
    QTest.keyClicks(box, str(text))
    settle(window)


def click(window, widget):
    assert widget.isVisible() and widget.isEnabled()
    QTest.mouseClick(widget, LEFT)
    settle(window)


def press(window, title, inside=None):
    buttons = (inside or window).findChildren(QPushButton)
    (found,) = [each for each in buttons if each.text() == title and each.isVisible()]
    click(window, found)


def choose(window, choice, title):
    choice.setCurrentIndex(choice.findText(title))
    assert choice.currentText() == title
    choice.activated.emit(choice.currentIndex())
    settle(window)


def page(window, name):
    """Go to a tab, and give its panel."""
    window.tabs.reveal(tab := getattr(window.tabs, name))
    settle(window)
    return tab.panel


def command(window, title):
    action = window.menus.commands[title]
    assert action.isEnabled()
    action.trigger()
    settle(window)


def pick(window, menu, title):
    menu.aboutToShow.emit()
    next(each for each in menu.actions() if title in each.text()).trigger()
    settle(window)


def drag(window, widget, *points):
    """The points are in the widget as it lies now, though it may move."""
    first, *rest = places = [widget.mapToGlobal(QPointF(each).toPoint()) for each in points]
    QTest.mousePress(widget, LEFT, pos=widget.mapFromGlobal(first))
    for place in rest:
        local = QPointF(widget.mapFromGlobal(place))
        move = QEvent.Type.MouseMove, local, QPointF(place), Qt.MouseButton.NoButton, LEFT, PLAIN
        QApplication.sendEvent(widget, QMouseEvent(*move))
        QApplication.processEvents()
    QTest.mouseRelease(widget, LEFT, pos=widget.mapFromGlobal(places[-1]))
    settle(window)


def text_of(widget):
    labels = [each for each in widget.findChildren(QLabel) if each.isVisible()]
    return "\n".join(each.text() for each in labels).replace("\u200b", "")


def fill_in(window, tool, **values):
    command(window, tool)
    dialog = QApplication.activeModalWidget()
    for name, value in values.items():
        if isinstance(field := dialog.inputs[name], QComboBox):
            choose(window, field, value)
        else:
            type_into(window, getattr(field, "edit", field), value)
    return dialog


def run_tool(window, tool, **values):
    click(window, fill_in(window, tool, **values).start)
    return window.session.job
