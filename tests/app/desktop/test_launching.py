import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from PySide6.QtCore import QUrl
from PySide6.QtGui import QFileOpenEvent
from PySide6.QtNetwork import QLocalSocket
from PySide6.QtWidgets import QWidget

from tensorweld.app.desktop.instance import Instance, watch_file_events
from tensorweld.app.desktop.log import log_file
from tensorweld.app.window.state.settings import load_settings
from tests.app.window.driving import PATIENCE

# The real launch, with `script` run every 50 ms once the window is there.
_LAUNCH = """
import os, sys, threading
from pathlib import Path
from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QApplication
from tensorweld.app.desktop import launching
from tensorweld.app.window import run
launching.PATIENCE_SECONDS = 120
attach = launching._attach
def attach_and_drive(instance, window):
    attach(instance, window)
    shown = lambda kind: [w for w in QApplication.topLevelWidgets() if type(w).__name__ == kind]
    state = globals() | {"shown": shown, "window": window, "ticks": 0}
    def tick():
        state["ticks"] += 1
        exec(sys.argv[2], state)
    timer = QTimer(state["window"], interval=50)
    timer.timeout.connect(tick)
    timer.start()
launching._attach = attach_and_drive
sys.exit(run([Path(name) for name in sys.argv[3:]]))
"""
_COPY_AND_QUIT = """
for dialog in shown("CrashDialog"):
    dialog.copy.click()
    print(ascii(QApplication.clipboard().text()))
    QApplication.exit()
"""


@pytest.fixture
def launch(tmp_path):
    started = []

    def start(script, *files, **options):
        command = [sys.executable, "-c", _LAUNCH, tmp_path, script, *files]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def said(process):
    return process.communicate(timeout=PATIENCE)[0]


@pytest.fixture
def serving(qtbot):
    with closing(Instance()) as instance:
        assert not instance.hand_over([], patience=0)
        window, instance.arrived = QWidget(), []
        qtbot.addWidget(window)
        window.show()
        instance.window = window
        instance.serve(window, instance.arrived.append)
        yield instance


def test_launches_at_once_meet_in_one_window(launch, job):
    script = (
        "recipe = window.session.recipe\n"
        "if recipe.model and recipe.loras and window.isVisible():\n"
        "    print(recipe.model, recipe.loras[0].path); window.close()"
    )
    processes = [launch(script, path.name, cwd=path.parent) for path in (job.model, job.lora)]
    assert sorted(said(each).strip() for each in processes) == ["", f"{job.model} {job.lora}"]
    assert [each.returncode for each in processes] == [0, 0]


def test_names_arrive_as_they_were_given(launch, serving, qtbot, tmp_path):
    names = ["模型 é.safetensors", 'a "b"\n.gguf', *(f"{n:0200}" for n in range(100))]
    process = launch("", *names, cwd=tmp_path)
    qtbot.waitUntil(lambda: process.poll() is not None, timeout=1000 * PATIENCE)
    assert serving.arrived == [[tmp_path / name for name in names]]


@pytest.mark.parametrize("message", [b"\xff\n", b'"name"\n', b"[1]\n", b"[" * (5 << 20)], ids=len)
def test_a_damaged_message_opens_nothing(serving, qtbot, message):
    socket = QLocalSocket()
    socket.connectToServer(serving.address)
    with qtbot.waitSignal(socket.disconnected, timeout=1000 * PATIENCE):
        socket.write(message)
    assert serving.arrived == []


def test_a_window_that_is_closing_does_not_take_files(serving, qtbot):
    serving.window.hide()
    socket = QLocalSocket()
    socket.connectToServer(serving.address)
    with qtbot.waitSignal(socket.disconnected, timeout=1000 * PATIENCE):
        socket.write(b'["a"]\n')
    assert serving.arrived == [] and not socket.bytesAvailable()


@pytest.mark.skipif(sys.platform != "linux", reason="the other systems always have a screen")
def test_without_a_display_the_window_is_refused(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    done = subprocess.run([sys.executable, "-m", "tensorweld.app"], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: there is no display")


def test_a_window_that_hangs_does_not_stop_another_from_opening(serving):
    with closing(Instance()) as second:
        assert not second.hand_over([Path("a")], patience=0.2)


@pytest.mark.skipif(sys.platform == "win32", reason="a named pipe has no mode")
def test_only_this_user_can_reach_the_socket(serving):
    assert Path(serving.address).stat().st_mode & 0o077 == 0


def test_files_from_the_finder_arrive(qapp, qtbot, tmp_path):
    owner, arrived = QWidget(), []
    qtbot.addWidget(owner)
    watch_file_events(owner, arrived.append)
    qapp.sendEvent(qapp, QFileOpenEvent(QUrl.fromLocalFile(tmp_path / "é.gguf")))
    assert arrived == [[tmp_path / "é.gguf"]]


@pytest.mark.parametrize(
    "fault",
    [
        "open(sys.argv[1] + '/my model')",
        "threading.Thread(target=open, args=[sys.argv[1] + '/my model']).start()",
    ],
)
def test_an_uncaught_error_is_shown_and_copied_without_paths(launch, tmp_path, fault):
    copied = said(launch(f"if ticks == 1: QTimer.singleShot(0, lambda: {fault})\n{_COPY_AND_QUIT}"))
    assert "FileNotFoundError" in copied
    assert tmp_path.name not in copied and "my model" not in copied
    assert "my model" in log_file().read_text("utf-8")


def test_a_hard_crash_is_reported_at_the_next_start_only(launch):
    said(crashed := launch("os.abort()"))
    assert crashed.returncode
    assert "Fatal Python error" in said(launch(_COPY_AND_QUIT))
    assert said(launch(f"{_COPY_AND_QUIT}\nif ticks == 3: window.close()")) == ""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
def test_a_signal_in_a_job_leaves_no_output_and_keeps_the_layout(launch, job, name):
    script = f"""
import signal
from tensorweld.core.engine import executor
if ticks == 1:
    execute = executor.execute
    def held(plan, progress, cancel):
        def wait(_):
            if not cancel.is_set():
                print(len(list(plan.recipe.output.parent.glob(".*partial"))), flush=True)
                os.kill(os.getpid(), signal.{name})
                cancel.wait()
        return execute(plan, progress=wait, cancel=cancel)
    executor.execute = held
    window.library_switch.setChecked(True)
if not window.session.queue.jobs:
    window.output_bar.start_job()
"""
    if signal.getsignal(getattr(signal, name)) == signal.SIG_IGN:
        pytest.skip("the signal is ignored, as under nohup")
    before = set(job.model.parent.iterdir())
    process = launch(script, job.model, job.lora)
    assert said(process).startswith("1") and process.returncode == 130
    assert set(job.model.parent.iterdir()) == before
    assert load_settings().show_library
