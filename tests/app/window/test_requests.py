import subprocess
import sys
import threading

from tensorweld.app.window.state.requests import Requests
from tests.app.window.driving import PATIENCE


def test_a_newer_request_supersedes_running_and_waiting_ones():
    posted, ran, answers = [], [], []
    requests, started, gate = Requests(posted.append), threading.Event(), threading.Event()

    def submit(number):
        def work(request):
            started.set()
            gate.wait(PATIENCE)
            ran.append(number)
            request.reply(answers.append, number)

        requests.submit("topic", work, answers.append)

    submit(1)
    assert started.wait(PATIENCE)
    submit(2)
    submit(3)
    gate.set()
    assert requests.wait(PATIENCE)
    for deliver in posted:
        deliver()
    assert (ran, answers) == ([1, 3], [3])


def test_closing_does_not_lose_a_save_that_has_yet_to_begin():
    posted, saved = [], []
    requests, started = Requests(posted.append), threading.Event()
    closing = threading.Event()

    def earlier(_):
        started.set()
        closing.wait(PATIENCE)

    requests.submit("save", earlier, print)
    assert started.wait(PATIENCE)
    requests.submit("save", saved.append, print)
    wait = requests.wait
    requests.wait = lambda: closing.set() or wait()
    requests.close()
    assert len(saved) == 1


def test_the_plots_and_the_kernels_have_no_first_import_in_common():
    """They load on two threads at once, where Python's import locks can deadlock."""
    script = """
import sys
import tensorweld.app.window.main_window
before = set(sys.modules)
{}
print(*(name for name in sys.modules.keys() - before if "." not in name))
"""
    plots, kernels = (
        set(subprocess.check_output([sys.executable, "-c", script.format(line)], text=True).split())
        for line in ("import pyqtgraph", "tensorweld.app.window.state.jobs.warm_up()")
    )
    assert "pyqtgraph" in plots and "numba" in kernels
    assert {name for name in plots & kernels if name[0] != "_"} <= sys.stdlib_module_names
