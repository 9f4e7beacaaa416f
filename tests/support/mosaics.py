import numpy as np


def realise(mosaic, sources, dtype=np.int64):
    """A mosaic's values, element by element, from `{name: array}`. Casts are not applied."""
    result = np.zeros(mosaic.shape, dtype)
    written = np.zeros(mosaic.shape, bool)
    for piece in mosaic.pieces:
        flat = sources[piece.source].reshape(-1)
        for turns in np.ndindex(*(run.length for run in piece.runs)):
            at, offset = list(piece.start), piece.offset
            for turn, run in zip(turns, piece.runs, strict=True):
                at[run.axis] += turn * run.step
                offset += turn * run.stride
            assert min(at, default=0) >= 0
            assert not written[tuple(at)], "pieces overlap"
            result[tuple(at)], written[tuple(at)] = flat[offset], True
    return result
