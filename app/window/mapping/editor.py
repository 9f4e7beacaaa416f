"""The AOA editor: highlighting, completion of keys, and errors marked in place."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from PySide6.QtCore import QEvent, QRect, QStringListModel, Qt, Signal
from PySide6.QtGui import (
    QColor,
    QKeyEvent,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QResizeEvent,
    QSyntaxHighlighter,
    QTextCharFormat,
    QTextCursor,
    QTextFormat,
)
from PySide6.QtWidgets import QCompleter, QPlainTextEdit, QTextEdit, QWidget

from ....core.aoa import AoaError, tokens
from ..state.completion import completions, word_before
from ..theme import code_font, colours

_PLACEHOLDER = """\
Rename, split or join tensors
on the way out. For example:

old.** -> new.**
b.$N.qkv -> q.$N, k.$N, v.$N, axis=0
unwanted.** -> _"""
_TAKEN_BY_COMPLETER = (Qt.Key.Key_Return, Qt.Key.Key_Enter, Qt.Key.Key_Tab, Qt.Key.Key_Escape)


class Highlighter(QSyntaxHighlighter):
    def highlightBlock(self, text: str) -> None:
        theme = colours()
        palette = {
            **dict.fromkeys(("arrow", "transpose"), theme.accent),
            **dict.fromkeys(("number", "string"), theme.good),
            "placeholder": theme.series[0],
            "attribute": theme.series[2],
            "punctuation": theme.muted,
            "comment": theme.faint,
            "error": theme.error,
        }
        for kind, start, stop in tokens(text):
            if kind in palette:
                self.setFormat(
                    _units(text[:start]), _units(text[start:stop]), QColor(palette[kind])
                )


class _LineNumbers(QWidget):
    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._editor = editor

    def paintEvent(self, event: QPaintEvent) -> None:
        editor, theme = self._editor, colours()
        block = editor.firstVisibleBlock()
        with QPainter(self) as painter:
            painter.setFont(editor.font())
            while block.isValid():
                top = editor.blockBoundingGeometry(block).translated(editor.contentOffset()).top()
                if top > self.height():
                    break
                line = block.blockNumber() + 1
                is_wrong = editor.error is not None and editor.error.line == line
                painter.setPen(theme.error if is_wrong else theme.faint)
                area = QRect(0, round(top), self.width() - 4, editor.fontMetrics().height())
                painter.drawText(area, Qt.AlignmentFlag.AlignRight, str(line))
                block = block.next()


class Editor(QPlainTextEdit):
    """Lines count from 1. `pointed` is 0 on leaving."""

    pointed = Signal(int)
    picked = Signal(int)

    def __init__(self) -> None:
        super().__init__()
        self.keys: Sequence[str] = ()
        self.error: AoaError | None = None
        self._pointed = 0
        self.setAccessibleName("AOA program")
        self.setFont(code_font())
        self.setPlaceholderText(_PLACEHOLDER)
        self.setTabChangesFocus(True)
        self.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        self.setAcceptDrops(False)
        self.viewport().setAcceptDrops(False)
        self.viewport().setMouseTracking(True)
        self.document().setDocumentMargin(6)
        self._highlighter = Highlighter(self.document())
        self._numbers = _LineNumbers(self)
        self._offered = QStringListModel(self)
        self.completer = QCompleter(self._offered, self)
        self.completer.setWidget(self)
        self.completer.setCompletionMode(QCompleter.CompletionMode.UnfilteredPopupCompletion)
        self.completer.activated.connect(self._complete)
        self.updateRequest.connect(lambda *_: self._numbers.update())
        self.blockCountChanged.connect(self._place_numbers)
        self.cursorPositionChanged.connect(self._moved)

    @property
    def line(self) -> int:
        return self.textCursor().blockNumber() + 1

    def replace_text(self, text: str) -> None:
        """As one edit, which Ctrl+Z takes back."""
        cursor = self.textCursor()
        cursor.select(QTextCursor.SelectionType.Document)
        cursor.insertText(text)
        self.moveCursor(QTextCursor.MoveOperation.Start)

    def retint(self) -> None:
        self._highlighter.rehighlight()

    def mark(
        self, error: AoaError | None, selected: Collection[int], hovered: Collection[int]
    ) -> None:
        theme, marks = colours(), []
        self.error = error
        for lines, colour in ((hovered, theme.raised), (selected, theme.selected)):
            for line in lines:
                style = QTextCharFormat()
                style.setBackground(QColor(colour))
                style.setProperty(QTextFormat.Property.FullWidthSelection, True)
                marks.append(self._span(line, 0, None, style))
        if error:
            style = QTextCharFormat()
            style.setBackground(QColor(theme.error_wash))
            style.setUnderlineColor(QColor(theme.error))
            style.setUnderlineStyle(QTextCharFormat.UnderlineStyle.WaveUnderline)
            marks.append(self._span(error.line, error.column - 1, error.length, style))
        self.setExtraSelections(marks)
        self._numbers.update()

    def reveal(self, line: int) -> None:
        block = self.document().findBlockByNumber(line - 1)
        area = self.blockBoundingGeometry(block).translated(self.contentOffset())
        if block.isValid() and (area.top() < 0 or area.bottom() > self.viewport().height()):
            self.verticalScrollBar().setValue(block.firstLineNumber())

    def keyPressEvent(self, event: QKeyEvent) -> None:
        popup = self.completer.popup()
        assert popup
        if popup.isVisible() and event.key() in _TAKEN_BY_COMPLETER:
            event.ignore()
            return
        is_asked = event.key() == Qt.Key.Key_Space and bool(
            event.modifiers() & Qt.KeyboardModifier.ControlModifier
        )
        if not is_asked:
            super().keyPressEvent(event)
        typed = event.text()
        wanted = (
            is_asked or (typed.isprintable() and typed) or (popup.isVisible() and typed == "\b")
        )
        offered = completions(self._before_cursor(), self.keys, is_asked) if wanted else []
        if not offered:
            popup.hide()
            return
        self._offered.setStringList(offered)
        popup.setFont(self.font())
        popup.setCurrentIndex(self.completer.completionModel().index(0, 0))
        area = self.cursorRect().translated(self.viewport().pos())
        area.setWidth(popup.sizeHintForColumn(0) + 32)
        self.completer.complete(area)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        super().mouseMoveEvent(event)
        self._point(self.cursorForPosition(event.position().toPoint()).blockNumber() + 1)

    def leaveEvent(self, event: QEvent) -> None:
        self._point(0)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._place_numbers()

    def _point(self, line: int) -> None:
        if line != self._pointed:
            self._pointed = line
            self.pointed.emit(line)

    def _moved(self) -> None:
        if self.hasFocus():
            self.picked.emit(self.line)

    def _place_numbers(self) -> None:
        width = self.fontMetrics().horizontalAdvance(str(max(10, self.blockCount()))) + 12
        self.setViewportMargins(width, 0, 0, 0)
        area = self.contentsRect()
        self._numbers.setGeometry(area.left(), area.top(), width, area.height())

    def _before_cursor(self) -> str:
        cursor = self.textCursor()
        cursor.movePosition(QTextCursor.MoveOperation.StartOfBlock, QTextCursor.MoveMode.KeepAnchor)
        return cursor.selectedText()

    def _complete(self, text: str) -> None:
        cursor = self.textCursor()
        start = cursor.position() - len(word_before(self._before_cursor()))
        cursor.setPosition(start, QTextCursor.MoveMode.KeepAnchor)
        cursor.insertText(text)

    def _span(
        self, line: int, start: int, length: int | None, style: QTextCharFormat
    ) -> QTextEdit.ExtraSelection:
        block = self.document().findBlockByNumber(min(line, self.blockCount()) - 1)
        text, cursor = block.text(), QTextCursor(block)
        # An error past the line's end marks its last character.
        start = max(0, min(start, len(text) - 1))
        cursor.setPosition(block.position() + _units(text[:start]))
        stop = (
            _units(text) + block.next().isValid()
            if length is None
            else _units(text[: start + length])
        )
        cursor.setPosition(block.position() + stop, QTextCursor.MoveMode.KeepAnchor)
        span = QTextEdit.ExtraSelection()
        span.cursor, span.format = cursor, style  # pyright: ignore[reportAttributeAccessIssue]
        return span


def _units(text: str) -> int:
    """Qt counts positions in UTF-16."""
    return len(text.encode("utf-16-le", "surrogatepass")) // 2
