import tomllib

from PySide6.QtCore import QPoint, Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import (
    QAbstractButton,
    QAbstractItemView,
    QAbstractSlider,
    QComboBox,
    QFileDialog,
    QLineEdit,
    QScrollBar,
    QWidget,
)
from safetensors import safe_open

from tensorweld.app.window import menus, theme
from tensorweld.core.user_files import config_folder
from tests.app.window.driving import (
    choose,
    click,
    command,
    drag,
    drop,
    page,
    pick,
    press,
    settle,
    text_of,
    type_into,
)
from tests.app.window.results import assert_fused, fuse

CONTROL = Qt.KeyboardModifier.ControlModifier


def strength(window, path):
    return window.stack.cards[path].strength


def test_a_drag_is_one_step_to_undo(window, flux):
    drop(window, flux.model, *flux.loras)
    slider = strength(window, flux.loras[0]).slider
    drag(window, slider, *(QPoint(round(slider._x(value)), 12) for value in (100, 120, 150, 50)))
    click(window, window.stack.cards[flux.loras[1]].remove)
    choose(window, window.output_bar.dtype, "q8_0")
    strength(window, flux.loras[0]).box.setFocus()
    for _ in range(3):
        QTest.keyClick(window.windowHandle(), Qt.Key.Key_Z, CONTROL)
    assert [entry.strength for entry in window.session.recipe.loras] == [1, 1]
    command(window, "Redo")
    assert_fused(fuse(window), flux, 0.5, 1)


def test_an_edit_after_a_pause_is_another_step(window, flux, clock):
    drop(window, flux.model, flux.loras[0])
    for text in ("0.25", "0.75"):
        type_into(window, strength(window, flux.loras[0]).box, text)
        clock.seconds += 2
    command(window, "Undo")
    assert window.session.recipe.loras[0].strength == 0.25


def test_cards_change_places_by_drag_and_by_key(window, flux):
    drop(window, flux.model, *flux.loras)
    card = window.stack.cards[flux.loras[0]]
    drag(window, card, *(QPoint(150, y) for y in (20, card.height(), 2 * card.height())))
    assert [entry.path for entry in window.session.recipe.loras] == [*reversed(flux.loras)]
    assert card.y() > window.stack.cards[flux.loras[1]].y()
    card.strength.slider.setFocus()
    QTest.keyClick(window.windowHandle(), Qt.Key.Key_Up, Qt.KeyboardModifier.AltModifier)
    assert [entry.path for entry in window.session.recipe.loras] == [*flux.loras]


def test_a_saved_recipe_is_edited_by_hand_and_opened(window, flux, tmp_path, monkeypatch):
    drop(window, flux.model, flux.loras[0])
    type_into(window, strength(window, flux.loras[0]).box, "0.0039")
    monkeypatch.setattr(menus, "ask_where_to_save", lambda *_: tmp_path / "mix.toml")
    command(window, "Save recipe")
    text = (path := tmp_path / "mix.toml").read_text()
    assert tomllib.loads(text)["lora"][0]["strength"] == 0.0039
    path.write_text(text.replace("0.0039", "-5"))
    command(window, "New")
    assert window.welcome.isVisible()

    window.menus.recent.parent().aboutToShow.emit()
    pick(window, window.menus.recent, "mix.toml")
    assert window.windowTitle().startswith("mix.toml –")
    assert_fused(fuse(window), flux, -5)
    path.write_text(text.replace("version = 1", "version = 99"))
    drop(window, path)
    assert "newer Tensorweld" in text_of(window.notices)


def test_an_output_reopens_and_a_moved_input_is_asked_for(window, flux, tmp_path, monkeypatch):
    drop(window, flux.model, *flux.loras)
    type_into(window, strength(window, flux.loras[0]).box, "0.8")
    fuse(window)
    drop(window, window.session.job.output)
    assert "made from flux.safetensors with style at 0.80, detail at 1.00" in text_of(
        window.notices
    )
    assert "Already fused in at 0.80" in text_of(window.stack)

    moved = flux.loras[1].rename(tmp_path / "renamed.safetensors")
    press(window, "Reopen its recipe")
    assert "detail.safetensors was not found" in text_of(window.notices)
    assert not window.output_bar.start.isEnabled()
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(moved), ""))
    press(window, "Find it…")
    type_into(window, strength(window, moved).box, "0.3")
    assert_fused(fuse(window), flux, 0.8, 0.3)


def test_the_next_run_has_the_unsaved_work_the_layout_and_the_theme(open_window, flux):
    first = open_window()
    drop(first, flux.model, flux.loras[0])
    type_into(first, strength(first, flux.loras[0]).box, "0.7")
    click(first, first.library_switch)
    dark = first.grab().toImage().pixelColor(2, 2)
    command(first, "Light")
    assert first.grab().toImage().pixelColor(2, 2).lightness() > 200 > dark.lightness()
    assert strength(first, flux.loras[0]).slider.colour == theme.LIGHT.lora(0)
    first.close()
    assert tomllib.loads((config_folder() / "window.toml").read_text())["theme"] == "light"

    second = open_window()
    press(second, "Restore unsaved work")
    command(second, "System")
    assert second.library.isVisible()
    assert_fused(fuse(second), flux, 0.7)


def test_a_newer_versions_settings_are_left_alone(open_window):
    (path := config_folder() / "window.toml").parent.mkdir(parents=True)
    path.write_text(text := "version = 2\ntheme = { name = 'sepia' }\n")
    open_window().close()
    assert path.read_text() == text


def test_metadata_edits_and_the_seed_reach_the_output(window, flux, save):
    drop(window, save("noted", flux.weights, {"owner": "me", "note": "old"}), flux.loras[0])
    command(window, "Metadata")
    panel = page(window, "metadata")
    panel.table.item(panel.keys.index("note"), 1).setText("new")
    settle(window)
    panel.table.selectRow(panel.keys.index("owner"))
    press(window, "Remove")
    type_into(window, panel.name, "licence")
    type_into(window, panel.value, "mine")
    press(window, "Add", panel)
    type_into(window, window.output_bar.options.seed, "42")
    fuse(window)
    with safe_open(window.session.job.output, "pt") as file:
        written = file.metadata()
    assert (written["note"], written["licence"], written.get("owner")) == ("new", "mine", None)
    assert '"seed":42' in written["tensorweld.recipe"]


def test_every_control_has_a_name_and_every_page_fits_a_small_screen(window, flux):
    drop(window, flux.model, *flux.loras)
    click(window, window.library_switch)
    kinds = QAbstractButton, QAbstractSlider, QAbstractItemView, QComboBox, QLineEdit
    for position in range(window.tabs.count()):
        window.tabs.reveal(window.tabs.widget(position))
        settle(window)
        assert (window.width(), window.height()) == (1280, 720)
        for each in window.findChildren(QWidget):
            takes_keys = each.isVisible() and each.focusPolicy() & Qt.FocusPolicy.TabFocus
            if takes_keys and isinstance(each, kinds) and not isinstance(each, QScrollBar):
                assert each.accessibleName() or each.text()
