"""Where the bundle's compiled kernels are kept. entry.py names this class to numba."""

import sys
from collections.abc import Callable
from pathlib import Path

from numba.core.caching import UserProvidedCacheLocator


class Locator(UserProvidedCacheLocator):
    """Frozen code has relative file names, so numba's own would cache once per working folder."""

    @classmethod
    def from_function(cls, py_func: Callable[..., object], py_file: str) -> object:
        return super().from_function(py_func, str(Path(sys._MEIPASS, py_file)))
