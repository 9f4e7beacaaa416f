"""How quickly the window opens, lists keys and a library, redraws, and how long it stalls.

python -m tests.benchmarks.bench_window   (under xvfb-run, or with QT_QPA_PLATFORM=offscreen)
"""

import os
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from math import prod
from pathlib import Path

from tests.benchmarks.harness import check_target, scratch_folder, write_random_model

REPEATS = 5
# The real entry point, made to leave as soon as its window has been painted.
_START = """
import os
from tensorweld.app.cli import main
from tensorweld.app.window.main_window import MainWindow
from PySide6.QtCore import QTimer
MainWindow.paintEvent = lambda *_: QTimer.singleShot(0, lambda: os._exit(0))
main([])
"""


def write_sparse(path, shapes):
    from tensorweld.core.dtypes import DType
    from tensorweld.core.storage.safetensors_format import make_header

    with path.open("wb") as stream:
        stream.write(make_header(((key, shape, DType.BF16) for key, shape in shapes.items()), {}))
        stream.truncate(stream.tell() + 2 * sum(map(prod, shapes.values())))


def make_files(folder):
    from safetensors.torch import save_file

    from tests.support.flux import flux_shapes, random_lora

    full, small = flux_shapes(19, 38, 3072), flux_shapes(1, 2, 3072)
    write_sparse(folder / "full.safetensors", full)
    for seed in range(5):
        save_file(random_lora(full, rank=1, seed=seed), folder / f"lora-{seed}.safetensors")
    save_file(random_lora(flux_shapes(1, 1)), original := folder / "tiny-lora")
    for number in range(5000):
        path = folder / "library" / str(number % 50) / f"style_{number}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        os.link(original, path)
    write_random_model(folder / "small.safetensors", small)
    save_file(random_lora(small, rank=32), folder / "small-lora.safetensors")
    experts = (f"layers.{n // 1000}.experts.{n % 1000}.weight" for n in range(100_000))
    write_sparse(folder / "experts.safetensors", dict.fromkeys(experts, (8, 8)))


def start_up():
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", _START], check=True)
    return time.perf_counter() - start


def measure(folder):
    """In a process that, like a user's, has never imported torch."""
    from PySide6.QtCore import QEventLoop, QTimer
    from PySide6.QtWidgets import QApplication

    from tensorweld.app.window.application import prepare
    from tensorweld.app.window.main_window import MainWindow
    from tensorweld.app.window.state.outputs import starting_programs
    from tensorweld.core import Report
    from tensorweld.core.library import save_folders
    from tests.app.window.driving import drop, page, send_drop, settle

    application = QApplication([])
    prepare(application)
    window = MainWindow()
    window.show()
    session, ticks = window.session, []
    ticker = QTimer(interval=5)
    ticker.timeout.connect(lambda: ticks.append(time.perf_counter()))
    ticker.start()
    settle(window)

    def timed(action, is_done=lambda: True):
        """Milliseconds until the result is painted."""
        start = time.perf_counter()
        action()
        while not is_done():
            application.processEvents(QEventLoop.ProcessEventsFlag.WaitForMoreEvents)
        application.processEvents()
        return 1000 * (time.perf_counter() - start)

    listed = timed(
        lambda: send_drop(window, [folder / "full.safetensors"]), window.key_tree.view.isVisible
    )
    results = [check_target("ms from drop to a 24 GB model's keys", listed, at_most=300)]
    drop(window, *sorted(folder.glob("lora-*")))
    window.warm_up()
    settle(window)
    slider, (grid,) = (
        next(iter(window.stack.cards.values())).strength.slider,
        page(window, "impact").grids,
    )
    moves = []
    for value in range(5, 200, 5):
        before = grid.shares
        moves.append(timed(lambda value=value: slider.setValue(value)))
        assert (grid.shares != before).any() and grid.isVisible()
        time.sleep(0.016)
    print(f"         slowest of {len(moves)} slider moves: {max(moves):.1f} ms")
    results += [check_target("ms from slider to map", statistics.median(moves), at_most=16)]
    session.edit(loras=session.recipe.loras[:1])
    session.edit(aoa=next(starting_programs(session.inputs.model.model))[1])
    mapping = page(window, "mapping")
    editor = mapping.editor
    editor.setFocus()
    editor.moveCursor(editor.textCursor().MoveOperation.EndOfLine)
    redraws = [
        timed(lambda: editor.insertPlainText("x"), lambda: session.preview.recipe is session.recipe)
        for _ in range(2 * REPEATS)
    ]
    assert not mapping.diagram.is_stale
    results += [check_target("ms from edit to redraw", statistics.median(redraws), at_most=100)]

    session.edit(loras=(), aoa=None)
    drop(window, folder / "small.safetensors", folder / "small-lora.safetensors")
    for dtype in ("keep", "fp8"):
        session.edit(dtype=dtype)
        settle(window)
        ticks[:] = [time.perf_counter()]
        timed(window.output_bar.start.click, lambda: not session.is_running)
        ticks.append(time.perf_counter())
        assert isinstance(session.job.outcome, Report), session.job.outcome
        session.job.outcome.output.unlink()
        stall = 1000 * max(after - before for before, after in pairwise(ticks))
        results += [check_target(f"ms of the longest stall in a fuse, {dtype}", stall, at_most=100)]

    session.edit(loras=(), dtype="keep")
    drop(window, folder / "experts.safetensors")
    filters = [
        timed(lambda text=text: window.key_tree.filter.setText(text))
        for text in ("e", "experts.9", "layers.5 77", "nothing", "")
    ]
    results += [check_target("ms to filter 100,000 keys, slowest", max(filters), at_most=100)]
    window.close()

    save_folders([folder / "library"])
    for label, rows, limit in (("first rows", 1, 500), ("all rows, from the cache", 5000, 1000)):
        window = MainWindow()
        window.show()
        settle(window)

        def is_listed(window=window, rows=rows):
            items = window.library.panel.view.rows.items
            return len(items) >= rows and (rows == 1 or items[-1].kind == "lora")

        listed = timed(lambda w=window: w.library_switch.setChecked(True), is_listed)
        results += [check_target(f"ms to the library's {label}", listed, at_most=limit)]
        settle(window)
        window.library_switch.setChecked(False)
        window.close()
    return all(results)


def main():
    if len(sys.argv) > 1:
        return measure(Path(sys.argv[1]))
    with scratch_folder() as folder:
        for kind in ("CONFIG", "STATE", "CACHE"):
            os.environ[f"XDG_{kind}_HOME"] = str(folder / kind)
        seconds = statistics.median(start_up() for _ in range(REPEATS))
        is_quick = check_target("seconds until the window is painted", seconds, at_most=1)
        make_files(folder)
        child = subprocess.run([sys.executable, "-m", __spec__.name, folder], check=False)
    return is_quick and not child.returncode


if __name__ == "__main__":
    sys.exit(not main())
