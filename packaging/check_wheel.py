"""Build the wheel, check what it holds, install it outside the checkout and run the main job.

Run it from an environment that has the project's dependencies. They are lent, not downloaded.
"""

from __future__ import annotations

import argparse
import shutil
import site
import sys
import tempfile
import zipfile
from pathlib import Path

from smoke import check_program
from tools import ROOT, SOURCE_FOLDERS, new_environment, output_of, require, run

_PIP = (sys.executable, "-m", "pip", "--quiet")
_WHERE = "import tensorweld.app.window.main_window as m; print(m.__file__)"


def build_wheel(folder: Path) -> Path:
    """From a copy, since an earlier build's leftovers in the checkout would hide a missing file."""
    source = folder / "source"
    for name in SOURCE_FOLDERS:
        shutil.copytree(
            ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = (path for name in SOURCE_FOLDERS for path in (source / name).rglob("*"))
    wanted = {f"tensorweld/{p.relative_to(source).as_posix()}" for p in files if p.is_file()}
    run(*_PIP, "wheel", "--no-deps", "--wheel-dir", folder, source)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    require(wanted <= held, "the wheel lacks\n  " + "\n  ".join(sorted(wanted - held)))
    require(held <= wanted, "the wheel also holds\n  " + "\n  ".join(sorted(held - wanted)))
    print(f"{wheel.name} holds all {len(held)} files")
    return wheel


def check_install(wheel: Path, home: Path) -> None:
    python = new_environment(home, with_pip=False)
    packages = Path(output_of(python, "-c", "import sysconfig as s; print(s.get_path('purelib'))"))
    # Folders named in a .pth file lend their packages, but not their editable installs.
    (packages / "lent.pth").write_text("\n".join(site.getsitepackages()), "utf-8")
    install = (*_PIP, "--python", python, "install", "--no-index", "--no-compile")
    run(*install, "--no-deps", "--ignore-installed", wheel)
    # With no index, this fails if the wheel would replace torch or anything else that is there.
    run(*install, "tensorweld")
    loaded = Path(output_of(python, "-c", _WHERE, cwd=home))
    require(loaded.is_relative_to(packages), f"{loaded} is not the wheel's")
    check_program(python.with_name("tensorweld"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="copy the checked wheel here")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        built = build_wheel(Path(scratch))
        check_install(built, Path(scratch, "environment"))
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
            shutil.copy(built, keep)
    print("The installed wheel fuses correctly")
