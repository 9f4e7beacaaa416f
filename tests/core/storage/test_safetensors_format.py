import json
import random

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from tensorweld.core import RefusalError, inspect


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(begin, end, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": shape or [end - begin], "data_offsets": [begin, end]}


GOOD = save({"a": torch.ones(3), "b": torch.ones(2, 2).half()}, {"note": "x"})
TWICE = b'{"a":%s,"a":%s}' % (json.dumps(entry(0, 1)).encode(), json.dumps(entry(1, 2)).encode())
BAD_FILES = {
    "empty": b"",
    f"ends after {len(GOOD) - 1} bytes, but its header describes {len(GOOD)}": GOOD[:-1],
    "header alone": GOOD[:20],
    f"it has {len(GOOD) + 1} bytes": GOOD + b"!",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:1\nsize 5\n",
    "web page": b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>Sign in</html>",
    "JSON text": b'{"error": "Unauthorized"}',
    "never finished": bytes(5000),
    "not a model or LoRA": b"\x89PNG\r\n\x1a\n" + bytes(range(99)),
    "overlaps": with_header({"a": entry(0, 2), "b": entry(1, 3)}, b"123"),
    "follows a gap": with_header({"a": entry(1, 2)}, b"12"),
    "used twice": with_header(TWICE, b"12"),
    r"\[3\] fp32 but has 4 bytes": with_header({"a": entry(0, 4, [3], "F32")}, b"1234"),
    "a cannot be read.*Q7": with_header({"a": entry(0, 1, dtype="Q7")}, b"1"),
    "a cannot be read.*shape": with_header({"a": entry(0, 1, [-1, -1])}, b"1"),
    "__metadata__ cannot be read": with_header({"__metadata__": {"steps": 3}}),
    "header cannot be read": with_header(b'{"a": \xff}'),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_cause(tmp_path, cause):
    path = tmp_path / "bad.safetensors"
    path.write_bytes(BAD_FILES[cause])
    with pytest.raises(RefusalError, match=f"bad.safetensors: .*{cause}"):
        inspect(path)


def test_damaged_headers_get_the_verdict_of_the_safetensors_library(tmp_path):
    rng, path, opened = random.Random(0), tmp_path / "m.safetensors", 0
    for _ in range(600):
        data = bytearray(GOOD)
        data[rng.randrange(len(GOOD) - 20)] = rng.choice(b'0123489-.e"[]{}, \0')
        path.write_bytes(data)
        try:
            theirs = {key: tuple(value.shape) for key, value in load(bytes(data)).items()}
        except SafetensorError:
            with pytest.raises(RefusalError):
                inspect(path)
        else:
            assert {key: each.shape for key, each in inspect(path).tensors.items()} == theirs
            opened += 1
    assert opened > 20
