"""The slice algebra: tensors as strided pieces of other tensors, with no data in sight."""

from .box import Box, Shape, box_shape, flat_boxes, flat_span, row_major_strides, whole_box
from .mosaic import Mosaic, concat, invert
from .piece import Piece, Run

__all__ = [
    "Box",
    "Mosaic",
    "Piece",
    "Run",
    "Shape",
    "box_shape",
    "concat",
    "flat_boxes",
    "flat_span",
    "invert",
    "row_major_strides",
    "whole_box",
]
