"""Every colour of the window, and the style sheet and icons made from them."""

from __future__ import annotations

import tomllib
from dataclasses import asdict, dataclass
from functools import cache
from importlib.resources import files
from string import Template

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QFont, QFontDatabase, QIcon, QImage, QPalette, QPixmap
from PySide6.QtWidgets import QApplication

from .state.settings import load_settings

_RESOURCES = files("tensorweld.resources")
_ICONS = tomllib.loads((_RESOURCES / "icons.toml").read_text("utf-8"))
_FONT_PIXELS = 13


@dataclass(frozen=True, slots=True)
class Theme:
    """`series` tell LoRAs and plotted lines apart, also for the colour-blind.

    `heat` and `diverging` are the stops of maps, which vary in lightness and from blue to yellow or
    orange for the same reason. `fault` marks NaN, infinity and overflow on them.
    """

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
    heat: tuple[str, ...]
    diverging: tuple[str, ...]
    fault: str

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
    heat=("#1c2236", "#2b3f7e", "#2a7198", "#2fa494", "#8ed071", "#f7e967"),
    diverging=("#8cc4ff", "#3a6cab", "#232730", "#a8622c", "#ffc078"),
    fault="#ffffff",
)

LIGHT = Theme(
    window="#eceef2",
    panel="#ffffff",
    raised="#f3f4f7",
    field="#fafbfc",
    border="#dfe2e8",
    strong_border="#c2c8d2",
    text="#1b2029",
    muted="#586273",
    faint="#808999",
    accent="#2563d0",
    accent_hover="#1c50ad",
    on_accent="#ffffff",
    selected="#dbe7fb",
    good="#12794e",
    warning="#8f5e00",
    error="#bf2f2a",
    warning_wash="#fcf3dc",
    error_wash="#fce9e7",
    series=("#d2691a", "#0c8f88", "#8a52cc", "#9a8700", "#cf4a82", "#4f9226"),
    heat=("#f1f3e2", "#bfe3b8", "#62bfbf", "#2c8cbb", "#2a52a0", "#16235e"),
    diverging=("#1c4f9c", "#7fb0e0", "#f0f1f3", "#efac6b", "#a8480c"),
    fault="#000000",
)

_current = DARK


def colours() -> Theme:
    return _current


def theme_named(name: str) -> Theme:
    """Any name but "light" and "dark" follows the system, and is dark if that has no wish."""
    is_system_light = QApplication.styleHints().colorScheme() == Qt.ColorScheme.Light
    return {"light": LIGHT, "dark": DARK}.get(name, LIGHT if is_system_light else DARK)


def apply_theme(application: QApplication, theme: Theme | None = None) -> None:
    """A widget that keeps a colour or an icon has a method `retint`, which this calls."""
    global _current
    theme = _current = theme or theme_named(load_settings().theme)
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
    for widget in application.allWidgets():
        if retint := getattr(type(widget), "retint", None):
            retint(widget)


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


def small_font() -> QFont:
    font = QApplication.font()
    font.setPixelSize(_FONT_PIXELS - 2)
    return font


def code_font() -> QFont:
    font = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont)
    font.setPixelSize(_FONT_PIXELS - 1)
    return font


def translucent(colour: str, opacity: float) -> QColor:
    result = QColor(colour)
    result.setAlphaF(opacity)
    return result
