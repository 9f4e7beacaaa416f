"""What a survey reports for one setting of the sliders."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .sections import Section


@dataclass(frozen=True, eq=False)
class Impact:
    """`ratios` holds ‖ΔW‖ ÷ ‖W‖ for each of the survey's keys, and `update_norms` holds ‖ΔW‖.

    A ratio is NaN until it is measured, and infinite for an update to a tensor of zeros.
    `provisional` marks those whose ‖W‖ is so far only sampled. `approximate` marks those where a
    kind that depends on the weights (DoRA, OFT) follows another LoRA; `Survey.measure_exactly`
    settles them. `overall` is the ratio over the measured tensors that the counted LoRAs touch.
    """

    ratios: np.ndarray
    update_norms: np.ndarray
    provisional: np.ndarray
    approximate: np.ndarray
    overall: float

    def grid(self, section: Section) -> np.ndarray:
        """The ratios as rows × columns, with NaN where there is no tensor."""
        return np.append(self.ratios, np.nan)[section.cells]


@dataclass(frozen=True, eq=False)
class Overlap:
    """`cosines[i, j]` is 1 where two LoRAs of the stack pull the same way and -1 where they cancel.

    It is NaN where either has no effect. `by_block[b, i, j]` is the same within `blocks[b]`, which
    are the main model's blocks and then the other bands that the stack touches. `combined` is
    ‖ΣΔ‖ ÷ √Σ‖Δ‖²: 1 for unrelated LoRAs, less when they cancel.
    """

    cosines: np.ndarray
    blocks: tuple[str, ...]
    by_block: np.ndarray
    combined: float


def cosines(grams: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.einsum("...ii->...i", grams))
    return np.clip(grams / (norms[..., :, None] * norms[..., None, :]), -1, 1)
