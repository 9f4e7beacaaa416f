"""Install the .deb in a minimal Debian with no Python, use it as a person would, and remove it.

Run as root: python packaging/check_deb.py dist/tensorweld_*.deb
It needs debootstrap, xvfb, xdotool, desktop-file-utils and appstream.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from smoke import Job
from tools import output_of, require, run

_USER, _HOME, _RUNTIME = "tester", "/home/tester", "/run/tester"
_ENTRY = "/usr/share/applications/tensorweld.desktop"
_APT = ("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qqy", "--no-install-recommends")
_WINDOW_SECONDS = 1.5
_FILE_TYPES = {
    "a.safetensors": "application/x-safetensors",
    "a.gguf": "application/x-gguf",
    "a.aoa": "text/x-aoa",
    "a.tensorweld.toml": "application/x-tensorweld-recipe",
}


class Debian:
    def __init__(self, root: Path) -> None:
        self.root, self.home = root, root / _HOME[1:]

    def as_root(self, *command: object) -> str:
        return output_of("chroot", self.root, "env", "LC_ALL=C", *command)

    def user_command(self, *command: object) -> list[str]:
        settings = (
            f"HOME={_HOME}",
            "PATH=/usr/bin",
            "LANG=C.UTF-8",
            f"XDG_RUNTIME_DIR={_RUNTIME}",
            f"DISPLAY={os.environ['DISPLAY']}",
        )
        words = (
            "chroot",
            f"--userspec={_USER}:{_USER}",
            self.root,
            "env",
            "-i",
            *settings,
            *command,
        )
        return [str(word).replace(f"{self.root}/", "/") for word in words]

    def as_user(self, *command: object) -> str:
        return output_of(*self.user_command(*command))

    def open(self, *command: object) -> None:
        """For gio, which returns while what it started runs on."""
        run(*self.user_command("gio", *command))

    def is_running(self) -> bool:
        return any((self.root / _RUNTIME[1:]).glob("tensorweld-*.lock"))


def wait_for(condition: Callable[[], object], what: str, seconds: float = 90) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        require(time.monotonic() < deadline, f"waited {seconds} s for {what}")
        time.sleep(0.02)


def windows(title: str = "Tensorweld") -> list[str]:
    search = ["xdotool", "search", "--onlyvisible", "--name", title]
    return subprocess.run(search, capture_output=True, text=True).stdout.split()


def press(keys: str) -> None:
    run("xdotool", "windowfocus", "--sync", windows()[0], "key", keys)


def quit_app(debian: Debian) -> None:
    press("ctrl+q")
    wait_for(lambda: not debian.is_running(), "the app to quit")


def fuse_in_window(debian: Debian, job: Job) -> None:
    def is_written() -> bool:
        press("ctrl+Return")  # does nothing until the plan is ready
        time.sleep(0.5)
        return job.output.exists()

    time.sleep(2)
    wait_for(is_written, "the output")
    require(len(windows()) == 1, "there is a second window")
    quit_app(debian)
    job.check_output(1)


def check_use(debian: Debian) -> None:
    job = Job(debian.home)
    debian.as_root("chown", "-R", f"{_USER}:", _HOME)
    debian.as_user("tensorweld", "fuse", job.model, "-l", f"{job.lora}:0.8", "-o", job.output)
    job.check_output(0.8)
    require(any(debian.home.glob(".cache/tensorweld/**/*.nbc")), "no kernel is in the user's cache")
    print(debian.as_user("env", "QT_QPA_PLATFORM=xcb", "tensorweld", "--check-bundle"))

    # Only now, so that these cannot make up for a missing dependency.
    debian.as_root(*_APT, "install", "libglib2.0-bin", "shared-mime-info", "desktop-file-utils")
    require(not any(debian.root.glob("usr/bin/python*")), "the root has a Python")
    for name in (*_FILE_TYPES, "pyproject.toml"):
        (debian.home / name).write_text("a = 1\n")
        kind = debian.as_user("gio", "info", "-a", "standard::content-type", debian.home / name)
        kind = kind.split()[-1]
        require(kind == _FILE_TYPES.get(name, kind), f"{name} is taken for {kind}")
        is_ours = "tensorweld.desktop" in debian.as_user("gio", "mime", kind)
        require(is_ours == (name in _FILE_TYPES), f"the wrong program opens {name}")

    debian.open("launch", _ENTRY, job.model, job.lora)
    wait_for(lambda: windows("model.*Tensorweld"), "the window to show the model")
    fuse_in_window(debian, job)
    print("The desktop entry opens a model and a LoRA, and they fuse correctly")

    debian.open("open", job.model, job.lora)  # one process for each, at once
    wait_for(lambda: windows("model.*Tensorweld"), "the window to show the model")
    fuse_in_window(debian, job)
    print("Files opened from a file manager meet in one window, and fuse correctly")


def seconds_to_window(debian: Debian) -> float:
    start = time.monotonic()
    debian.open("launch", _ENTRY)
    wait_for(windows, "the window")
    seconds = time.monotonic() - start
    time.sleep(0.5)
    quit_app(debian)
    return seconds


def check_package(deb: Path, debian: Debian) -> None:
    package = output_of("dpkg-deb", "--field", deb, "Package")
    debian.as_root("useradd", "--create-home", _USER)
    debian.as_root("install", "-d", "-m700", "-o", _USER, _RUNTIME)
    debian.as_root(*_APT, "update")
    shutil.copy(deb, debian.root / "tmp/app.deb")
    debian.as_root(*_APT, "install", "/tmp/app.deb")
    run("desktop-file-validate", debian.root / _ENTRY[1:])
    run("appstreamcli", "validate", "--no-net", *debian.root.glob("usr/share/metainfo/*weld*"))
    check_use(debian)
    seconds = statistics.median(seconds_to_window(debian) for _ in range(5))
    print(f"The window appears in {seconds:.2f} s; the target is {_WINDOW_SECONDS} s")

    own = set(debian.home.rglob("*"))
    debian.as_root(*_APT, "purge", package)
    left = [path for top in ("usr", "etc") for path in (debian.root / top).rglob("*tensorweld*")]
    require(not left, f"removing the package left {left}")
    require(own == set(debian.home.rglob("*")), "removing the package changed the user's files")
    print("The package is removed, and the user's files are kept")


@contextmanager
def virtual_screen() -> Iterator[None]:
    command = ["Xvfb", "-displayfd", "1", "-noreset", "-screen", "0", "1600x1000x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        os.environ["DISPLAY"] = f":{server.stdout.readline().strip()}"
        try:
            yield
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("deb", type=Path)
    parser.add_argument("--suite", default="bookworm")
    parser.add_argument("--base", type=Path, help="copy this debootstrapped root, to save time")
    parser.add_argument("--root", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.root:
        with virtual_screen():
            check_package(options.deb, Debian(options.root))
        return
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "debian")
        if options.base:
            run("cp", "--archive", options.base, root)
        else:
            source = (options.suite, root, "http://deb.debian.org/debian")
            run("debootstrap", "--variant=minbase", *source, stdout=subprocess.DEVNULL)
        for name in ("hosts", "resolv.conf"):
            shutil.copy(Path("/etc", name), root / "etc")
        # In namespaces of their own, the mount and every process end with the check.
        mount = 'mount -t proc proc "$0/proc" && exec "$@"'
        inner = (sys.executable, __file__, options.deb, "--root", root)
        run("unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", mount, root, *inner)


if __name__ == "__main__":
    main()
