"""Where the bundle starts."""

import os
import sys
from pathlib import Path

from tensorweld.core.user_files import cache_folder

# A windowed program has no streams on Windows.
for name in ("stdout", "stderr"):
    if getattr(sys, name) is None:
        setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115

# Programs that we start, such as the file manager, must not load the bundle's libraries.
os.environ.pop("LD_LIBRARY_PATH", None)
if "LD_LIBRARY_PATH_ORIG" in os.environ:
    os.environ["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH_ORIG"]

# numba ties a cached kernel to the executable, and Windows has two.
caches = cache_folder()
os.environ.setdefault("NUMBA_CACHE_DIR", str(caches / "kernels" / Path(sys.executable).stem))
os.environ["NUMBA_CACHE_LOCATOR_CLASSES"] = "kernel_cache.Locator"
os.environ.setdefault("TRITON_CACHE_DIR", str(caches / "triton"))

if sys.argv[1:] == ["--check-bundle"]:
    from self_check import main
else:
    from tensorweld.app.cli import main

main()
