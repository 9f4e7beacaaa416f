"""The .deb and the portable archive. Building them takes Debian or Ubuntu."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from datetime import date
from importlib.metadata import version
from pathlib import Path
from string import Template

from contents import is_carried
from tools import ROOT, output_of, require, run

from tensorweld.app.desktop import freedesktop, identity
from tensorweld.app.desktop.identity import APP_ID, NAME

Entry = tuple[str, str, str]
"""PyInstaller's: a file's name in the bundle, its source and its kind."""

_TEMPLATES = Path(__file__).with_name("templates")
# Stripping a library that its wheel has patched can break it, so only the large ones are named.
_STRIPPED = (
    "libtorch_cpu.so",
    "libtorch_python.so",
    "libllvmlite.so",
    "libtriton.so",
    "libpython3*",
)
_COMPLETIONS = {
    "bash": f"bash-completion/completions/{NAME}",
    "zsh": f"zsh/vendor-completions/_{NAME}",
    "fish": f"fish/vendor_completions.d/{NAME}.fish",
}
# NVIDIA's driver, and cluster networking that CUDA loads only where it exists.
_OPTIONAL = re.compile(r"lib(cuda|nvidia-ml|mlx5|rdmacm|ibverbs|fabric|ucp|ucs|mpi|oshmem|pmix)\.")


def without_system_libraries(files: list[Entry]) -> list[Entry]:
    return [each for each in files if not _is_system(each) or is_carried(each[0])]


def copyright_files(files: list[Entry]) -> dict[str, Path]:
    libraries = [each[0] for each in files if _is_system(each) and "python" not in each[0]]
    return {name: Path("/usr/share/doc", name, "copyright") for name in _owners(libraries)}


def _is_system(entry: Entry) -> bool:
    name, source, kind = entry
    return kind == "BINARY" and "/" not in name and not Path(source).is_relative_to(sys.prefix)


def _owners(libraries: Iterable[str]) -> list[str]:
    """The Debian packages that hold these libraries."""
    triplet = f"{os.uname().machine}-linux-gnu"
    search = ["dpkg-query", "--search", *(f"*/lib/{triplet}/{name}" for name in libraries)]
    found = subprocess.run(search, capture_output=True, text=True)
    require(not found.returncode, f"install the libraries that the bundle needs:\n{found.stderr}")
    return sorted(set(re.findall(r"(?m)^([\w.+-]+):", found.stdout)))


def strip(bundle: Path) -> None:
    large = (path for pattern in _STRIPPED for path in bundle.rglob(pattern))
    run(
        "strip",
        "--strip-unneeded",
        "--no-merge-notes",
        *(path for path in large if not path.is_symlink()),
    )


def dependencies(bundle: Path) -> list[str]:
    """The packages of every library that the bundle links to and does not hold."""
    binaries = [bundle / NAME, *(path for path in bundle.rglob("*.so*") if path.is_file())]
    headers = subprocess.run(["objdump", "-p", *binaries], capture_output=True, text=True).stdout
    needed = set(re.findall(r"NEEDED +(\S+)", headers)) - {path.name for path in binaries}
    owners = _owners(name for name in needed if not _OPTIONAL.match(name))
    # A name that ends in t64 provides the older name too, which more releases know.
    packages = {name.removesuffix("t64") for name in owners} - {"libc6"}
    glibc = max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers)))
    return [f"libc6 (>= 2.{glibc})", *sorted(packages), "fonts-dejavu-core | fonts-inter"]


def metainfo() -> str:
    types = (f"<mediatype>{each.mime}</mediatype>" for each in identity.file_types())
    return _filled("metainfo.xml", media_types="\n    ".join(types), date=date.today())


def _filled(template: str, **values: object) -> str:
    text = Template((_TEMPLATES / template).read_text("utf-8"))
    return text.substitute(vars(identity), version=version(NAME), **values)


def make_deb(bundle: Path, out: Path, flavour: str, quick: bool) -> Path:
    package, other = (f"{NAME}-cuda", NAME) if flavour == "cuda" else (NAME, f"{NAME}-cuda")
    root = bundle.with_name("deb")
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(bundle, root / "usr/lib" / NAME, symlinks=True, copy_function=os.link)
    (root / "usr/bin").mkdir()
    (root / "usr/bin" / NAME).symlink_to(f"../lib/{NAME}/{NAME}")

    shared = freedesktop.shared_files([f"/usr/bin/{NAME}"])
    shared[f"metainfo/{APP_ID}.metainfo.xml"] = metainfo().encode()
    shared[f"doc/{package}/copyright"] = (ROOT / "LICENSE").read_bytes()
    for shell, name in _COMPLETIONS.items():
        asking = os.environ | {"_TENSORWELD_COMPLETE": f"source_{shell}"}
        shared[name] = f"{output_of(bundle / NAME, env=asking)}\n".encode()
        require(b"_TENSORWELD_COMPLETE" in shared[name], f"there is no completion for {shell}")
    architecture = output_of("dpkg", "--print-architecture")
    control = _filled(
        "control",
        package=package,
        other=other,
        architecture=architecture,
        size=output_of("du", "-sk", bundle).split()[0],
        depends=", ".join(dependencies(bundle)),
        devices="the CPU or an NVIDIA GPU" if flavour == "cuda" else "the CPU",
    )
    written = {f"usr/share/{name}": content for name, content in shared.items()}
    for name, content in (written | {"DEBIAN/control": control.encode()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    run("chmod", "-R", "u+rwX,go+rX,go-w", root)

    deb = out / f"{package}_{version(NAME)}_{architecture}.deb"
    compression = ("-Zzstd", "-z1") if quick else ("-Zxz", "-z6")
    run("dpkg-deb", "--root-owner-group", *compression, "--build", root, deb)
    shutil.rmtree(root)
    return deb


def make_archive(bundle: Path, stem: Path, quick: bool) -> Path:
    archive = Path(f"{stem}.tar.{'zst' if quick else 'xz'}")
    packing = ("--use-compress-program", "zstd -1" if quick else "xz -T0", "--owner=0", "--group=0")
    run("tar", *packing, "-cf", archive, "-C", bundle.parent, bundle.name)
    return archive
