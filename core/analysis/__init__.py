"""What a stack of LoRAs does to a model, before anything is written.

    survey = Survey(model, matches)        # from headers; one per set of files
    survey.measure(progress, cancel)       # off the UI thread
    impact = survey.impact(entries)        # on every slider move
    grids = [impact.grid(section) for section in survey.sections]

`spectrum_of` and `view_tensor` read tensors, so they also belong off the UI thread.
"""

from .figures import Impact, Overlap
from .sections import Section
from .spectrum import Spectrum, spectrum_of
from .statistics import Statistics
from .survey import Survey
from .tensor_view import QUANTITIES, TensorView, matrix_shape, view_tensor

__all__ = [
    "QUANTITIES",
    "Impact",
    "Overlap",
    "Section",
    "Spectrum",
    "Statistics",
    "Survey",
    "TensorView",
    "matrix_shape",
    "spectrum_of",
    "view_tensor",
]
