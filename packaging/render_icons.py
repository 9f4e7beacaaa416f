"""Redraw the icons in resources/desktop/ after the logo changes. Needs Pillow."""

from pathlib import Path

from PIL import ImageQt
from PySide6.QtCore import QSize
from PySide6.QtGui import QImageReader

RESOURCES = Path(__file__).parents[1] / "resources"

if __name__ == "__main__":
    reader = QImageReader(str(RESOURCES / "tensorweld.svg"))
    reader.setScaledSize(QSize(1024, 1024))
    logo = ImageQt.fromqimage(reader.read())
    logo.resize((256, 256)).save(RESOURCES / "desktop/tensorweld.png", optimize=True)
    logo.save(RESOURCES / "desktop/tensorweld.ico", sizes=[(n, n) for n in (16, 32, 48, 256)])
    logo.save(RESOURCES / "desktop/tensorweld.icns")
