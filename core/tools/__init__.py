"""Making LoRAs and comparing models. Merges and component edits are fields of a `Recipe`.

Each tool takes its job, `progress` and `cancel`, and gives a report. With `dry_run`, those that
write refuse what they can from headers, and say what they would write.
"""

from ..plan.tool_jobs import Combine, Compare, ConvertLora, Extract, Resize, ToolJob
from .combining import combine
from .comparing import compare
from .converting import convert_lora
from .extraction import extract
from .reports import Comparison, CurvePoint, LayerResult, TensorDifference, ToolReport
from .resizing import resize, resize_curve
from .running import run_tool

__all__ = [
    "Combine",
    "Compare",
    "Comparison",
    "ConvertLora",
    "CurvePoint",
    "Extract",
    "LayerResult",
    "Resize",
    "TensorDifference",
    "ToolJob",
    "ToolReport",
    "combine",
    "compare",
    "convert_lora",
    "extract",
    "resize",
    "resize_curve",
    "run_tool",
]
