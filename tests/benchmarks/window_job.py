"""Runs a recipe in an open window, and prints the seconds from starting it to its end."""

import sys
import time
from pathlib import Path

from PySide6.QtCore import QEventLoop
from PySide6.QtWidgets import QApplication

from tensorweld.app.window.application import prepare
from tensorweld.app.window.main_window import MainWindow
from tests.app.window.driving import drop, settle


def main():
    application = QApplication([])
    prepare(application)
    window = MainWindow()
    window.show()
    window.warm_up()
    drop(window, Path(sys.argv[1]))
    settle(window)
    start, session = time.perf_counter(), window.session
    if session.recipe.model:
        window.output_bar.start.click()
    else:
        session.take(session.notices[0].actions[0])  # a tool's recipe offers to be queued
    while session.is_running:
        application.processEvents(QEventLoop.ProcessEventsFlag.WaitForMoreEvents)
    print(f"seconds={time.perf_counter() - start}")
    assert session.job.has_succeeded, session.job.outcome
    window.close()


if __name__ == "__main__":
    main()
