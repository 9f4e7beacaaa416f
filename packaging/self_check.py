"""`tensorweld --check-bundle`: load what is otherwise loaded only on first use."""

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from contents import modules_in


def main() -> None:
    from PySide6.QtWidgets import QApplication

    from tensorweld import core
    from tensorweld.app.desktop.licences import components
    from tensorweld.app.window.application import prepare
    from tensorweld.app.window.main_window import MainWindow

    application = QApplication(["tensorweld"])
    prepare(application)
    has_triton = find_spec("triton") is not None
    names = [
        n for n in modules_in(Path(core.__file__).parents[1]) if has_triton or "triton" not in n
    ]
    for name in (*names, f"shellingham.{os.name}"):
        import_module(name)
    window = MainWindow()
    window.show()
    window.warm_up()
    application.processEvents()
    if application.windowIcon().pixmap(32).isNull():
        raise SystemExit("error: Qt cannot draw SVG")
    window.close()
    print(f"{len(names)} modules, {len(components())} licences, Qt on {application.platformName()}")
