"""torch's .ckpt, .pt, .pth and .bin files, through its reader that runs no code."""

from __future__ import annotations

import pickletools
import struct
import threading
import warnings
import zipfile
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from ..errors import RefusalError, refusing_os_errors
from .faults import MAX_HEADER_BYTES
from .pickle_views import by_offset
from .safetensors_format import Contents
from .tensors import InputFile, MemoryTensor, Stored

_ZIP = b"PK"
_WRAPPERS = ("state_dict", "model_state_dict", "module", "model")
_reading = threading.Lock()
"""torch has one list of allowed classes, and a reader that ends takes its own off it."""


class _Ignored:
    """Stands in for a trainer's object, and does nothing."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _IgnoredDict:
    """Stands in for a trainer's mapping. The reader only fills plain dictionaries."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def read_pickle(path: Path) -> Contents:
    """Zip-based files are read by offset. The older format has to be loaded whole."""
    file = InputFile.at(path)
    with refusing_os_errors(path, "read it"), path.open("rb") as stream:
        try:
            classes, records = _survey(stream)
            tensors: dict[str, Stored] | None = None
            if records:
                tensors = by_offset(file, _tensors_in(_load(stream, classes, "meta")), records)
            if tensors is None:
                loaded = _tensors_in(_load(stream, classes, "cpu")).items()
                tensors = {k: MemoryTensor.of(k, t.resolve_neg().resolve_conj()) for k, t in loaded}
        except RefusalError as refusal:
            raise RefusalError(refusal.problem, file=path, remedy=refusal.remedy) from None
        except Exception as error:  # a damaged pickle can make the reader raise anything
            raise RefusalError(
                f"this torch file is damaged, or holds more than plain data ({_reason(error)})",
                file=path,
                remedy="Download it again, or look for a .safetensors version.",
            ) from None
    return Contents(file, tensors, {})


def _reason(error: Exception) -> str:
    # torch wraps the cause in advice to switch its protection off.
    cause = error.__context__ if "weights_only" in str(error) and error.__context__ else error
    return (str(cause).strip().splitlines() or [type(cause).__name__])[0][:200]


def _survey(stream: IO[bytes]) -> tuple[set[str], dict[int, int]]:
    """The classes that the pickle names, and the size of the data at each offset."""
    is_zip = stream.read(len(_ZIP)) == _ZIP
    stream.seek(0)
    if not is_zip:
        # The model is the fourth pickle, after a magic number, a version and system details.
        return {name for _ in range(4) for name in _named_classes(stream)}, {}
    with zipfile.ZipFile(stream) as archive:
        entries = archive.infolist()
        pickle = next((each for each in entries if each.filename.endswith("/data.pkl")), None)
        if pickle is None:
            raise RefusalError("this is a zip archive, not a model", remedy="Unpack it first.")
        if pickle.file_size > MAX_HEADER_BYTES:
            raise RefusalError(f"its description is over the limit of {MAX_HEADER_BYTES:,} bytes")
        packed = sum(each.compress_size for each in entries)
        if sum(each.file_size for each in entries) > 8 * packed + 2**26:
            raise RefusalError("it would unpack to over eight times its size, which no model does")
        with archive.open(pickle) as content:
            classes = set(_named_classes(content))
        order = next((each for each in entries if each.filename.endswith("/byteorder")), None)
        if order and archive.read(order) != b"little":
            return classes, {}
    records = {}
    for entry in entries:
        if entry.compress_type == zipfile.ZIP_STORED:
            stream.seek(entry.header_offset + 26)
            start = entry.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
            records[start] = entry.file_size
    return classes, records


def _named_classes(stream: IO[bytes]) -> Iterator[str]:
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name == "GLOBAL":
            module, _, name = str(argument).partition(" ")
            # torch writes Python 2's names, and translates them as it reads.
            yield ".".join(
                NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
            )


def _load(stream: IO[bytes], classes: set[str], device: str) -> Any:
    import torch

    # The reader prefers its own list of tensor classes to these stand-ins.
    ignored: Any = [(_IgnoredDict if n.lower().endswith("dict") else _Ignored, n) for n in classes]
    allowing = torch.serialization.safe_globals(ignored)
    with _reading, allowing, warnings.catch_warnings(action="ignore"):
        stream.seek(0)  # given a path, torch would tell the format by its name
        return torch.load(stream, map_location=device, weights_only=True)


def _tensors_in(loaded: Any) -> dict[str, Any]:
    """Those of the model in a trainer's wrappers, with nested dictionaries' keys joined by dots."""
    import torch

    loaded = loaded if isinstance(loaded, Mapping) else {}
    for _ in _WRAPPERS:
        inner = next((loaded[k] for k in _WRAPPERS if isinstance(loaded.get(k), Mapping)), None)
        if inner is None:
            break
        loaded = inner

    seen = set()

    def flattened(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        seen.add(id(values))
        for key, value in values.items():
            if isinstance(value, torch.Tensor):
                yield f"{prefix}{key}", value
            elif isinstance(value, Mapping) and id(value) not in seen:
                yield from flattened(value, f"{prefix}{key}.")

    tensors: dict[str, Any] = {}
    for key, tensor in flattened(loaded, ""):
        if tensors.setdefault(key, tensor) is not tensor:
            raise RefusalError(f"its nested dictionaries give two tensors the name {key}")
    if not tensors:
        raise RefusalError(
            "this torch file holds no dictionary of tensors",
            remedy="Save the model's state_dict(), not the model itself.",
        )
    return tensors
