"""Painting one cluster of the diagram, on the screen or into an export."""

from __future__ import annotations

import re

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QFont, QPainter, QPainterPath, QPen

from ..state.diagram import Block, Figure, Rect, Ribbon
from ..state.slices import Focus
from ..theme import colours, translucent

_LINE = 15
_ONE_LINE = 20
_BLOCK = re.compile(r"(?:[^.]*\.)*?\d+\.(?=[^.]*\.)|[^.]*\.")


def ribbon_path(ribbon: Ribbon) -> QPainterPath:
    left, right, start, end = ribbon.left, ribbon.right, ribbon.start, ribbon.end
    middle = (left + right) / 2
    start_low, end_low = start.y + max(start.height, 1), end.y + max(end.height, 1)
    path = QPainterPath(QPointF(left, start.y))
    path.cubicTo(middle, start.y, middle, end.y, right, end.y)
    path.lineTo(right, end_low)
    path.cubicTo(middle, end_low, middle, start_low, left, start_low)
    path.closeSubpath()
    return path


def draw_figure(
    painter: QPainter, figure: Figure, visible: QRectF, selection: Focus, hover: Focus
) -> None:
    theme, font = colours(), QFont(painter.font())
    font.setPixelSize(12)
    painter.setFont(font)
    shown = [
        ribbon
        for ribbon in figure.ribbons
        if min(ribbon.start.y, ribbon.end.y) < visible.bottom()
        if max(ribbon.start.y + ribbon.start.height, ribbon.end.y + ribbon.end.height)
        > visible.top()
    ]
    for ribbon in shown:
        ends = ribbon.slice.source, ribbon.slice.destination
        if hover.holds(*ends) or selection.holds(*ends):
            fill = translucent(theme.accent, 0.45 if hover.holds(*ends) else 0.28)
        else:
            fill = translucent(theme.muted, 0.14)
        painter.fillPath(ribbon_path(ribbon), fill)
    for block in figure.blocks:
        if QRectF(*block.label).intersects(visible) or QRectF(*block.rect).intersects(visible):
            is_lit = any(
                block.key in (focus.outputs if block.is_output else focus.sources)
                for focus in (selection, hover)
            )
            _draw_block(painter, block, is_lit)
    painter.setPen(QPen(QColor(theme.panel), 1))
    painter.setBrush(Qt.BrushStyle.NoBrush)
    for ribbon in shown:
        for part in (ribbon.start, ribbon.end):
            if min(part.width, part.height) >= 3:
                painter.drawRect(QRectF(*part))
    font.setPixelSize(11)
    painter.setFont(font)
    _draw_ribbon_labels(painter, shown, at_end=sum(b.is_output for b in figure.blocks) > 1)


def _draw_block(painter: QPainter, block: Block, is_lit: bool) -> None:
    theme = colours()
    fate_colour = {"dropped": theme.error, "added": theme.good}.get(block.fate)
    painter.fillRect(QRectF(*block.rect), fate_colour or (theme.accent if is_lit else theme.faint))
    # LoRAs that share a tensor take a stripe each, so that none hides another.
    loras = sorted({overlay.lora for overlay in block.overlays})
    for (x, y, width, height), lora, _ in block.overlays:
        stripe = width / len(loras)
        painter.fillRect(
            QRectF(x + loras.index(lora) * stripe, y, stripe, height), theme.lora(lora)
        )

    head, tail = _split_key(block.key)
    lines = [(head, theme.muted)] if head else []
    lines += [(tail, theme.accent_hover if is_lit else theme.text), (block.caption, theme.muted)]
    side = Qt.AlignmentFlag.AlignLeft if block.is_output else Qt.AlignmentFlag.AlignRight
    top = block.label.middle - _LINE * len(lines) / 2
    for position, (text, colour) in enumerate(lines):
        area = QRectF(block.label.x, top + position * _LINE, block.label.width, _LINE + 1)
        painter.setPen(colour)
        elide = Qt.TextElideMode.ElideLeft
        painter.drawText(
            area, side, painter.fontMetrics().elidedText(text, elide, int(area.width()))
        )
    if fate_colour:
        x = block.rect.x - 108 if block.is_output else block.rect.x + block.rect.width + 8
        side = Qt.AlignmentFlag.AlignRight if block.is_output else Qt.AlignmentFlag.AlignLeft
        painter.setPen(fate_colour)
        painter.drawText(QRectF(x, block.rect.middle - _LINE / 2, 100, _LINE + 1), side, block.fate)


def _split_key(key: str) -> tuple[str, str]:
    """A long key takes two lines: its block, and its name in the block."""
    found = _BLOCK.match(key) if len(key) > _ONE_LINE else None
    return (found[0], key[found.end() :]) if found else ("", key)


def _draw_ribbon_labels(painter: QPainter, ribbons: list[Ribbon], *, at_end: bool) -> None:
    """Labels sit at the end where the ribbons have fanned out. Any that would overlap is left to
    the tooltip."""
    metrics, taken = painter.fontMetrics(), []
    painter.setPen(colours().text)
    for ribbon in filter(lambda each: each.text, ribbons):
        room = ribbon.right - ribbon.left - 10
        elide = Qt.TextElideMode.ElideRight
        one_line = ribbon.text.replace("\n", "  ")
        text = one_line if metrics.horizontalAdvance(one_line) < room else ribbon.text
        lines = [metrics.elidedText(line, elide, int(room)) for line in text.split("\n")]
        height = metrics.height() * len(lines)
        anchor: Rect = ribbon.end if at_end else ribbon.start
        area = QRectF(ribbon.left + 5, anchor.middle - height / 2, room, height)
        if not any(area.intersects(other) for other in taken):
            taken.append(area)
            side = Qt.AlignmentFlag.AlignRight if at_end else Qt.AlignmentFlag.AlignLeft
            painter.drawText(area, side, "\n".join(lines))
