"""Every colour of the window, and the style sheet and icons made from them."""

from __future__ import annotations

import tomllib
from dataclasses import asdict, dataclass
from functools import cache
from importlib.resources import files
from string import Template

from PySide6.QtGui import QColor, QFont, QFontDatabase, QIcon, QImage, QPalette, QPixmap
from PySide6.QtWidgets import QApplication

_RESOURCES = files("tensorweld.resources")
_ICONS = tomllib.loads((_RESOURCES / "icons.toml").read_text("utf-8"))
_FONT_PIXELS = 13


@dataclass(frozen=True, slots=True)
class Theme:
    """`series` tell LoRAs and plotted lines apart, also for the colour-blind."""

    window: str
    panel: str
    raised: str
    field: str
    border: str
    strong_border: str
    text: str
    muted: str
    faint: str
    accent: str
    accent_hover: str
    on_accent: str
    selected: str
    good: str
    warning: str
    error: str
    warning_wash: str
    error_wash: str
    series: tuple[str, ...]

    def lora(self, position: int) -> str:
        return self.series[position % len(self.series)]


DARK = Theme(
    window="#101216",
    panel="#181b21",
    raised="#21252d",
    field="#12151a",
    border="#282d37",
    strong_border="#3b424f",
    text="#e4e7ec",
    muted="#98a1b0",
    faint="#697282",
    accent="#6ea8fe",
    accent_hover="#8dbbff",
    on_accent="#0b1526",
    selected="#233450",
    good="#63d2a1",
    warning="#edbd62",
    error="#f58b86",
    warning_wash="#2d2921",
    error_wash="#32242a",
    series=("#f2a25c", "#56c9c1", "#c79bf2", "#e3d56a", "#f08fb4", "#9bd07a"),
)

_current = DARK


def colours() -> Theme:
    return _current


def apply_theme(application: QApplication, theme: Theme = DARK) -> None:
    global _current
    _current = theme
    application.setStyle("Fusion")
    font = application.font()
    font.setFamilies(
        ["Inter", QFontDatabase.systemFont(QFontDatabase.SystemFont.GeneralFont).family()]
    )
    font.setPixelSize(_FONT_PIXELS)
    font.setFeature(QFont.Tag("calt"), 0)  # Inter would draw AOA's "->" as an arrow
    application.setFont(font)
    role, palette = QPalette.ColorRole, QPalette(QColor(theme.raised), QColor(theme.window))
    for roles, colour in (
        ((role.WindowText, role.Text, role.ButtonText, role.HighlightedText), theme.text),
        ((role.Base,), theme.panel),
        ((role.Highlight, role.Accent), theme.selected),
        ((role.PlaceholderText,), theme.faint),
    ):
        for each in roles:
            palette.setColor(each, QColor(colour))
    application.setPalette(palette)
    sheet = Template((_RESOURCES / "window.qss").read_text("utf-8"))
    application.setStyleSheet(sheet.substitute(asdict(theme)))


def icon(name: str, colour: str | None = None) -> QIcon:
    """One of resources/icons.toml."""
    made = QIcon()
    made.addPixmap(_drawn(name, colour or _current.muted))
    made.addPixmap(_drawn(name, _current.faint), QIcon.Mode.Disabled)
    return made


@cache
def _drawn(name: str, colour: str) -> QPixmap:
    drawing = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="64" height="64" viewBox="0 0 16 16">'
        f'<path d="{_ICONS[name]}" fill="none" stroke="{colour}" stroke-width="1.25" '
        'stroke-linecap="round" stroke-linejoin="round"/></svg>'
    )
    return QPixmap.fromImage(QImage.fromData(drawing.encode()))


def logo() -> QIcon:
    return QIcon(str(_RESOURCES / "tensorweld.svg"))


def code_font() -> QFont:
    font = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont)
    font.setPixelSize(_FONT_PIXELS - 1)
    return font


def translucent(colour: str, opacity: float) -> QColor:
    result = QColor(colour)
    result.setAlphaF(opacity)
    return result
