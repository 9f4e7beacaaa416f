# The bundle, for every system. packaging/build.py runs this.
import os
import sys
import sysconfig
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from PyInstaller.utils.hooks import collect_submodules, copy_metadata

sys.path.insert(0, SPECPATH)
import contents
import linux

from tensorweld.app.desktop import identity, licences, macos

package = identity.RESOURCES.parents[1]
is_cuda = os.environ["BUNDLE_FLAVOUR"] == "cuda"
left_out = [*contents.UNUSED_MODULES, *(() if is_cuda else contents.TORCH_COMPILER)]

ours = contents.modules_in(package)
modules = [*ours, "kernel_cache", "numba._devicearray"]
for loaded_by_name in ("rich._unicode_data", "shellingham"):
    modules += collect_submodules(loaded_by_name)
data = [
    (str(path), str(path.parent.relative_to(package.parent)))
    for path in package.rglob("*")
    if path.is_file() and path.suffix not in (".py", ".pyc")
]
required = {each.name.lower() for each in licences.installed_requirements()}
left_out += {"safetensors"} - required  # installed to judge the smoke test's output
for name in required.difference(left_out):
    data += copy_metadata(name)
if find_spec("triton"):
    # Triton compiles its launcher against Python's headers.
    modules += collect_submodules("triton")
    data += copy_metadata("triton")
    data.append((sysconfig.get_path("include"), f"include/python{sysconfig.get_python_version()}"))

found = Analysis(
    [str(Path(SPECPATH, "entry.py"))],
    datas=data,
    hiddenimports=modules,
    excludes=left_out,
    # Triton reads a kernel's source, and numba caches a kernel only if its file exists.
    module_collection_mode={"tensorweld": "pyz+py"} | {n: "py" for n in ours if "triton" in n},
)
files = [each for each in found.binaries + found.datas if contents.is_wanted(each[0])]

gnu = Path(os.environ["BUNDLE_LICENCES"])
python_home = sys.base_prefix if sys.platform == "win32" else sysconfig.get_path("stdlib")
texts = {
    "Qt (LGPL 3)": gnu / "LGPL-3",
    "Qt (GPL 3, which LGPL 3 extends)": gnu / "GPL-3",
    "Python": Path(python_home, "LICENSE.txt"),
}
if sys.platform == "linux":
    files = linux.without_system_libraries(files)
    texts |= linux.copyright_files(files)
folder = licences.BUNDLED.relative_to(package.parent)
files += [(str(folder / f"{title}.txt"), str(path), "DATA") for title, path in texts.items()]

archive = PYZ(found.pure)


def program(name, console):
    icon = str(identity.RESOURCES / "tensorweld.ico") if sys.platform == "win32" else None
    return EXE(
        archive, found.scripts, exclude_binaries=True, name=name, console=console, icon=icon
    )


# Only on Windows must a program choose between having a console and being a window.
programs = [program("tensorweld", console=sys.platform != "darwin")]
if sys.platform == "win32":
    programs.append(program("tensorweld-window", console=False))
bundle = COLLECT(*programs, files, name="tensorweld")

if sys.platform == "darwin":
    BUNDLE(
        bundle,
        name=f"{identity.TITLE}.app",
        icon=str(identity.RESOURCES / "tensorweld.icns"),
        bundle_identifier=identity.APP_ID,
        version=version("tensorweld"),
        info_plist={
            "CFBundleDocumentTypes": macos.document_types(),
            "LSMinimumSystemVersion": "14.0",
            "NSHighResolutionCapable": True,
        },
    )
