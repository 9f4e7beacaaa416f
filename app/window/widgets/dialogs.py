"""Questions that wait for an answer."""

from __future__ import annotations

from pathlib import Path

from PySide6.QtWidgets import QFileDialog, QMessageBox, QWidget


def ask_where_to_save(parent: QWidget, title: str, suggestion: Path) -> Path | None:
    dialog = QFileDialog(parent, title, str(suggestion), f"*{suggestion.suffix}")
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.setDefaultSuffix(suggestion.suffix)
    return Path(dialog.selectedFiles()[0]) if dialog.exec() else None


def is_agreed(parent: QWidget, question: str) -> bool:
    """Enter says no. Qt may read the question as HTML, so it must hold no text from a file."""
    yes, no = QMessageBox.StandardButton.Yes, QMessageBox.StandardButton.No
    return QMessageBox.question(parent, "Tensorweld", question, yes | no, no) == yes
