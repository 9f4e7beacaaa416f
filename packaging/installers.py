"""Check a finished bundle, and wrap it for this system. packaging/build.py runs this."""

from __future__ import annotations

import os
import platform
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import linux
from smoke import check_bundle
from tools import run

from tensorweld.app.desktop.identity import NAME, RESOURCES, TITLE
from tensorweld.app.desktop.windows import CLASSES, registry_settings


def main(bundles: Path, out: Path, flavour: str, quick: bool) -> None:
    out.mkdir(parents=True, exist_ok=True)
    system = "macos" if sys.platform == "darwin" else platform.system().lower()
    stem = out / f"{NAME}-{version(NAME)}-{system}-{platform.machine().lower()}-{flavour}"
    bundle = bundles / (f"{TITLE}.app" if system == "macos" else NAME)
    if system == "linux":
        linux.strip(bundle)
    check_bundle(bundle / ("Contents/MacOS" if system == "macos" else "") / NAME)
    if system == "linux":
        made = [
            linux.make_deb(bundle, out, flavour, quick),
            linux.make_archive(bundle, stem, quick),
        ]
    else:
        made = [(make_dmg if system == "macos" else make_setup)(bundle, stem, quick)]
    unpacked = sum(path.lstat().st_size for path in bundle.rglob("*") if not path.is_dir())
    for path in made:
        print(f"{path}: {path.stat().st_size / 1e6:.0f} MB, {unpacked / 1e6:.0f} MB installed")


def make_dmg(application: Path, stem: Path, quick: bool) -> Path:
    volume, image = application.with_name("volume"), Path(f"{stem}.dmg")
    shutil.rmtree(volume, ignore_errors=True)
    run("ditto", application, volume / application.name)
    (volume / "Applications").symlink_to("/Applications")
    kind = ("-format", "ULFO" if quick else "ULMO", "-fs", "HFS+")
    run("hdiutil", "create", "-ov", "-volname", TITLE, "-srcfolder", volume, *kind, image)
    return image


def make_setup(bundle: Path, stem: Path, quick: bool) -> Path:
    registry = bundle.with_name("registry.iss")
    registry.write_text(inno_registry(), "utf-8")
    definitions = {
        "Version": version(NAME),
        "Bundle": bundle,
        "Registry": registry,
        "Icon": RESOURCES / f"{NAME}.ico",
        "Compression": "lzma2/fast" if quick else "lzma2/max",
    }
    usual = Path(os.environ["PROGRAMFILES(X86)"], "Inno Setup 6/ISCC.exe")
    run(
        *(shutil.which("iscc") or usual, "/Q", f"/O{stem.parent}", f"/F{stem.name}-setup"),
        *(f"/D{name}={value}" for name, value in definitions.items()),
        Path(__file__).with_name("templates") / "windows.iss",
    )
    return Path(f"{stem}-setup.exe")


def inno_registry() -> str:
    program = r"{app}\tensorweld-window.exe"
    lines = []
    for each in registry_settings(f'"{program}"', f"{program},0"):
        value = each.value.replace('"', '""')
        lines.append(
            rf'Root: HKA; Subkey: "{CLASSES}\{each.key}"; ValueType: string; '
            f'ValueName: "{each.name}"; ValueData: "{value}"; '
            f"Flags: {'uninsdeletekey' if each.ours else 'uninsdeletevalue'}\n"
        )
    return "".join(lines)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).absolute(), sys.argv[3], "--quick" in sys.argv)
