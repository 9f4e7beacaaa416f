"""What goes into a bundle, and what stays out."""

from __future__ import annotations

import re
from pathlib import Path

UNUSED_MODULES = (
    *("tkinter", "setuptools", "pip", "sqlite3", "readline", "curses", "pydoc_data", "requests"),
    *("numpy.f2py", "numba.cuda", "numba.tests", "numba.pycc"),
    *("numba.np.ufunc.tbbpool", "numba.np.ufunc.omppool"),
    *("pyqtgraph.opengl", "pyqtgraph.examples", "pyqtgraph.jupyter", "PySide6.QtDBus"),
)
TORCH_COMPILER = (
    *("torch._dynamo", "torch._inductor", "torch.onnx", "torch._numpy"),
    *("torch.testing._internal.distributed", "torch.testing._internal.opinfo"),
    *("sympy", "mpmath", "networkx", "jinja2", "fsspec"),
)
"""Left in the CUDA bundle, where it is a hundredth of the size and some operators may want it."""

_UNUSED_FILES = re.compile(
    r"""
      torch/(test|include|share)/ | torch/bin/(?!torch_shm_manager)
    | torch/lib/[^/]*(_test|aoti_custom_ops|backend_with_compiler)\.
    | triton/backends/(amd/lib|nvidia/lib/cupti) | triton/_C/libproton
    | (.*/)?(lib)?cudnn_(adv|cnn|engines|heuristic|ops)[\w.]*\.(dll|so)  # loaded to convolve
    | .*\.dist-info/(direct_url\.json|sboms/)
    | PySide6/(Qt/)?translations/ | PySide6/opengl32sw
    | PySide6/(Qt/)?plugins/(
          egldeviceintegrations | generic | networkinformation | tls | xcbglintegrations
        | wayland-graphics-integration-\w+/(?!libqt-plugin-wayland-egl)  # title bars need that one
        | imageformats/(lib)?q(pdf|tga|tiff|wbmp|icns)
        | platforms/(lib)?q(eglfs|linuxfb|minimal|vkkhr|vnc|direct2d)
        | platformthemes/libqgtk3 | platforminputcontexts/(lib)?qtvirtualkeyboard
      )
    | (.*/)?(lib)?Qt6?(EglFS|EglFs|Qml|Quick|Pdf|VirtualKeyboard)
    """,
    re.VERBOSE,
)
# Linux libraries that a desktop may lack, or name differently. The rest must be the system's own,
# as they have to match its drivers, fonts and display server.
_CARRIED_LIBRARIES = re.compile(
    r"lib(python3|bz2|lzma|ffi|ssl|crypto|uuid"
    r"|xcb-(cursor|icccm|image|keysyms|render-util|util))\b"
)


def is_wanted(name: str) -> bool:
    """`name` is a file's path inside the bundle."""
    return not _UNUSED_FILES.match(name.replace("\\", "/"))


def is_carried(library: str) -> bool:
    return bool(_CARRIED_LIBRARIES.match(library))


def modules_in(package: Path) -> list[str]:
    """Many are imported late or by name, so they are found as files."""
    paths = (path.relative_to(package.parent).with_suffix("") for path in package.rglob("*.py"))
    names = (".".join(path.parts).removesuffix(".__init__") for path in paths)
    return sorted(name for name in names if not name.endswith("__main__"))
