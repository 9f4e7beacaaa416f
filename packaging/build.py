"""Build this system's installers from a commit: python packaging/build.py [--cuda]

The bundle gets an environment of its own, so it holds nothing that only tests or tools need.
"""

from __future__ import annotations

import argparse
import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from tools import ROOT, SOURCE_FOLDERS, new_environment, output_of, run

TORCH, CUDA = "torch==2.13.0", "cu130"
BUILD_TOOLS = ("pyinstaller>=6.22,<7", "safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--cuda", action="store_true", help="bundle torch's CUDA build")
    option("--torch", metavar="WHEEL", help="a file or requirement, instead of PyTorch's index")
    option("--revision", default="HEAD", help="the commit to build")
    option("--quick", action="store_true", help="compress lightly")
    option("--out", type=Path, default=ROOT / "dist")
    option("--work", type=Path, default=ROOT / "build", help="kept, to speed up the next build")
    option(
        "--gnu-licences",
        type=Path,
        default=Path("/usr/share/common-licenses"),
        help="a folder with the files LGPL-3 and GPL-3, which Qt's wheels lack",
    )
    options = parser.parse_args()
    if options.cuda and sys.platform == "darwin":
        parser.error("macOS has no CUDA; its one build uses the Apple GPU")
    flavour = "cuda" if options.cuda else "cpu"
    work = options.work.absolute() / flavour

    source = snapshot(options.revision, work / "source")
    python = new_environment(work / "environment")
    pip = (python, "-m", "pip", "install", "--quiet", "--no-compile")
    run(*pip, *([options.torch] if options.torch else torch_requirement(options.cuda)))
    run(*pip, source, *BUILD_TOOLS)
    installed = Path(output_of(python, "-c", "import sysconfig as s; print(s.get_path('purelib'))"))
    # Every package in the source goes in, whether or not pyproject.toml lists it.
    shutil.rmtree(installed / "tensorweld")
    for folder in SOURCE_FOLDERS:
        shutil.copytree(source / folder, installed / "tensorweld" / folder)

    settings = {"BUNDLE_FLAVOUR": flavour, "BUNDLE_LICENCES": str(options.gnu_licences.absolute())}
    places = ("--distpath", work / "bundle", "--workpath", work / "analysis")
    freeze = ("-P", "-m", "PyInstaller", "--noconfirm", "--log-level=WARN", *places)
    run(python, *freeze, source / "packaging/tensorweld.spec", env=os.environ | settings)
    quick = ["--quick"] if options.quick else []
    run(python, source / "packaging/installers.py", work / "bundle", options.out, flavour, *quick)


def snapshot(revision: str, folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def torch_requirement(cuda: bool) -> list[str]:
    if sys.platform == "darwin":
        return [TORCH]
    variant = CUDA if cuda else "cpu"
    return [f"{TORCH}+{variant}", f"--extra-index-url=https://download.pytorch.org/whl/{variant}"]


if __name__ == "__main__":
    main()
