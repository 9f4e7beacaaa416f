"""Huge files that take no room on disk."""

import json


def write_after_padding(path, key, padding, weight):
    """A safetensors file of `padding` unwritten bytes named `key`, and then `last.weight`."""
    span = [padding, padding + weight.nbytes]
    entries = {
        key: {"dtype": "U8", "shape": [padding], "data_offsets": [0, padding]},
        "last.weight": {"dtype": "F32", "shape": list(weight.shape), "data_offsets": span},
    }
    header = json.dumps(entries).encode()
    with path.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        stream.seek(padding, 1)
        stream.write(weight.numpy().tobytes())
