"""The arrays and number formats that figures use. This module does not import matplotlib."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage

ERROR_MARK = "misclassified"
FLIP_MARK = "changed prediction"
MISDRAWN_MARK = "misdrawn sample"
MAX_UNLABELED_CLASSES = 6  # Not every reader can distinguish more classes by color.
MAX_LEGEND_CLASSES = 20  # More classes share colors, and only zone labels identify them.
MAX_LABELED_ZONES = 150


@dataclass(frozen=True, eq=False)
class PlotData:
    """One decision map. Row 0 of each image is the bottom, and indices refer to `classes`."""

    class_indices: np.ndarray
    confidence: np.ndarray
    extent: tuple[float, float, float, float]
    classes: list[str]
    embedding: np.ndarray
    sample_class_indices: np.ndarray
    marks: dict[str, np.ndarray]  # A mask of the samples per mark. If empty, none is drawn.
    extrapolation: np.ndarray | None
    other_class_indices: np.ndarray | None  # The pixels' class indices under a second model.
    hue: pd.Series | None = None  # Values that color the samples, in place of their class.
    focus: tuple[int, ...] = ()  # If not empty, the only classes that are colored.

    @property
    def needs_zone_labels(self) -> bool:
        """Whether color alone cannot identify the zones: they are many, or `hue` is set."""
        return len(self.classes) > MAX_UNLABELED_CLASSES or self.hue is not None

    @cached_property
    def listed_classes(self) -> list[int]:
        """The indices of all classes if they are few, and else of those that occur."""
        if len(self.classes) <= MAX_LEGEND_CLASSES:
            return list(range(len(self.classes)))
        arrays = self.class_indices, self.other_class_indices, self.sample_class_indices
        return sorted({int(i) for each in arrays if each is not None for i in np.unique(each)})

    def is_in_focus(self, class_indices: np.ndarray) -> np.ndarray:
        """Return whether each class is in `focus`, or True for all if that is empty."""
        return np.isin(class_indices, self.focus) | (not self.focus)

    def find_label_positions(self) -> dict[int, np.ndarray]:
        """Return candidate (x, y) for each zone's label, as fractions of the extent.

        Zones are in order of decreasing area, and positions in order of decreasing depth.
        """
        stride = -(-max(self.class_indices.shape) // 100)
        class_indices, positions = self.class_indices[::stride, ::stride], {}
        areas = pd.Series(class_indices[self.is_in_focus(class_indices)]).value_counts()
        for class_index in areas.index[:MAX_LABELED_ZONES]:
            padded_zone = np.pad(class_indices == class_index, 1)
            depths = ndimage.distance_transform_edt(padded_zone)[1:-1, 1:-1].ravel()
            pixels = np.argsort(-depths)[: np.sum(depths >= depths.max() / 2)]
            y, x = np.unravel_index(pixels[:: -(-len(pixels) // 16)], class_indices.shape)
            positions[class_index] = (np.column_stack([x, y]) + 0.5) / class_indices.shape[::-1]
        return positions

    def count_coincident(self, mask: np.ndarray | bool = True) -> np.ndarray:
        """Count, for each sample, the samples in `mask` that are drawn at the same point."""
        weights = np.broadcast_to(mask, len(self.embedding))
        return np.bincount(self.dot_indices, weights).astype(int)[self.dot_indices]

    @cached_property
    def points(self) -> np.ndarray:
        """The samples' positions as fractions of the extent, rounded below a screen pixel."""
        left, right, bottom, top = self.extent
        return ((self.embedding - [left, bottom]) / [right - left, top - bottom]).round(4)

    @cached_property
    def dot_indices(self) -> np.ndarray:
        """An index per sample, which is equal for samples at the same point."""
        return pd.factorize(self.points @ [1, 1j], use_na_sentinel=False)[0]


@dataclass(frozen=True, eq=False)
class ExplorerData:
    """A family of maps of the same samples on one grid, with one map per slider step."""

    plots: list[PlotData]
    step_names: list[str]  # The name of each map.
    layers: dict[str, tuple[str, np.ndarray]]  # A title, and one image per step.
    sample_tables: list[pd.DataFrame]  # Per step, the predictions for the displayed samples.
    sample_indices: np.ndarray  # The indices of the displayed samples.
    previews: np.ndarray | None  # The text or the thumbnail of each displayed sample.
    metadata: dict[str, Any]  # For the script: feature names, categories and ranges, and more.
    arrays: dict[str, np.ndarray]  # The features of the displayed samples and of the pixels.


def format_signed(value: float, digits: int = 3) -> str:
    """Format `value` with its sign, rounded to `digits` significant digits.

    >>> format_signed(1234.5), format_signed(-0.012345)
    ('+1,230', '-0.0123')
    """
    return f"{float(f'{value:.{digits}g}'):+,.10g}"
