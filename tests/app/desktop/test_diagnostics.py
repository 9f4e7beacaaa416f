import getpass
import platform
import subprocess
import sys

import pytest

from tensorweld.app.desktop import diagnostics, log
from tensorweld.app.desktop.diagnostics import anonymous


@pytest.mark.parametrize(
    "path",
    [
        "/home/zoe/Secret Plans/x.safetensors",
        r"C:\Users\Zoe O'Secret\x (1).gguf",
        "C:/Users/zoe/secret",
        r"\\secret-nas\zoe\x.gguf",
        "~/secret models/zoe",
        "secret/zoe.gguf",
        "file:///Volumes/Secret/zoe",
    ],
)
@pytest.mark.parametrize("template", ["Error: {}: it is damaged", "Error, damaged: {!r}"])
def test_paths_go_and_the_rest_stays(path, template):
    text = anonymous(template.format(path))
    assert "zoe" not in text.lower() and "secret" not in text.lower()
    assert text.startswith("Error") and "damaged" in text


@pytest.mark.parametrize(
    ("path", "kept"),
    [
        (diagnostics.__file__, "tensorweld/app/desktop/diagnostics.py"),
        (r"C:\Users\Zoe K\env\Lib\site-packages\torch\serialization.py", "torch/serialization.py"),
        ("typer/core.py", "typer/core.py"),
        ("/home/zoe/bin/run.py", "run.py"),
    ],
)
def test_a_stack_keeps_its_modules(path, kept):
    assert anonymous(f'  File "{path}", line 7, in f') == f'  File "{kept}", line 7, in f'


def test_the_names_of_the_user_and_the_computer_go(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(platform, "node", lambda: "studio.example")
    assert anonymous("Ann_lora cannot reach STUDIO") == "<name>_lora cannot reach <name>"


def test_the_log_rotates_and_its_end_is_in_the_diagnostics(monkeypatch):
    # pytest-xdist cannot carry a captured record that is not valid Unicode.
    monkeypatch.setattr(log.log, "propagate", False)
    log.start_log()
    for number in range(500):
        log.log.info("entry %d \udcff %s", number, "x" * 9_000)
    sizes = [path.stat().st_size for path in log.log_file().parent.iterdir()]
    assert len(sizes) == 3 and max(sizes) < 1.01 * log.MAX_BYTES
    assert "entry 499" in diagnostics.diagnostics()


def test_the_command_line_needs_no_qt():
    script = (
        "import sys; from tensorweld.app.cli.desktop import desktop\n"
        "from tensorweld.app.desktop import diagnostics, launcher\n"
        "print({'PySide6', 'torch', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
