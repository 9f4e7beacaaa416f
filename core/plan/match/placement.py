"""One change of one layer, at its place in a model."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from ...adapters.kinds import Change
from ...geometry import Mosaic, Shape, whole_box


class Placement(NamedTuple):
    """`view` is the parameter that it changes and `frame` is what its operation sees of that.

    If it `needs` another shape than the stored one, the view is of a whole tensor.
    """

    name: str
    role: str
    change: Change
    view: Mosaic
    frame: Mosaic
    needs: Shape | None = None

    @staticmethod
    def of(name: str, role: str, change: Change, view: Mosaic, resized: bool) -> Placement:
        needs = view.shape if resized else None
        if change.box and (reach := _reach(view.shape, change)) != view.shape:
            needs, view = reach, Mosaic.whole(view.pieces[0].source, reach, view.dtype)
        return Placement(name, role, change, view, _framed(view, change), needs)

    @property
    def key(self) -> str | None:
        """The checkpoint's key, if the parameter lies in one."""
        pieces = self.view.pieces
        return pieces[0].source if len(pieces) == 1 else None

    @property
    def spot(self) -> Hashable:
        """Equal for two placements that cover the same elements in the same order."""
        return tuple((piece.source, piece.offset, piece.size) for piece in self.frame.pieces)

    def moved(self, key: str, shape: Shape) -> Placement:
        """On the same rows and columns of the whole tensor `key`."""
        change = self.change._replace(box=self.change.box or whole_box(self.view.shape))
        view = Mosaic.whole(key, shape, self.view.dtype)
        return self._replace(change=change, view=view, frame=_framed(view, change))


def _reach(shape: Shape, change: Change) -> Shape:
    return tuple(
        max(length, axis.stop) for length, axis in zip(shape, change.box or (), strict=True)
    )


def _framed(view: Mosaic, change: Change) -> Mosaic:
    frame = view.crop(change.box) if change.box else view
    if change.shape is not None:
        frame = frame.reshape(change.shape)
    return frame.permute((1, 0)) if change.turned else frame
