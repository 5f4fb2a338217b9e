"""The map explorer, and its base: HTML elements that embed their script and data."""

import base64
import io
import json
import os
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from PIL import Image

from planewise.parallel import make_batch_slices, map_in_threads
from planewise.paths import write_atomically
from planewise.plotting.data import (
    ERROR_MARK,
    FLIP_MARK,
    MAX_LEGEND_CLASSES,
    MISDRAWN_MARK,
    ExplorerData,
    PlotData,
)
from planewise.plotting.style import (
    assign_class_colors,
    get_class_colors,
    truncate_label,
    wrap_label,
)

MISSING_BYTE = 255  # Layers are quantized to one byte. This value marks NaN.
MAX_TEXT_LENGTH = 1000
MAX_LOSSLESS_VALUES = 1024  # Larger thumbnails are compressed with loss.
SHARED_SCRIPT = Path(__file__).with_name("widget.js")
HTML_HEAD = (
    '<!doctype html><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    "<title>Map</title>"
)


@dataclass(frozen=True, repr=False)
class Widget:
    """An interactive figure that Jupyter and Quarto display."""

    html: str

    def save(self, path: str | Path) -> None:
        """Write the widget to `path` as a standalone HTML page."""
        with write_atomically(Path(path)) as temporary_path:
            temporary_path.write_text(HTML_HEAD + self.html, "utf-8")

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        # For text/html output, Quarto would load require.js and jQuery from a CDN.
        if "QUARTO_DOCUMENT_PATH" in os.environ:
            return {"text/markdown": f"```{{=html}}\n{self.html}\n```"}
        return {"text/html": self.html}

    def __repr__(self) -> str:
        return f"Widget({len(self.html) / 1e6:.1f} MB)"


def build_widget(script: Path, data: Any, **binary: bytes) -> Widget:
    """Build the element `planewise-<name>` that `script`, a file `<name>.js`, defines.

    `data` and `binary` are compressed and base64-encoded. The scripts insert users' text only as
    text nodes, so it is never parsed as HTML.
    """
    attributes = ""
    for key, payload in ({"json": json.dumps(data, allow_nan=False).encode()} | binary).items():
        attributes += f' data-{key}="{base64.b64encode(zlib.compress(payload)).decode()}"'
    code = SHARED_SCRIPT.read_text("utf-8") + script.read_text("utf-8")
    tag = f"planewise-{script.stem}"
    return Widget(f"<{tag}{attributes}></{tag}>\n<script>(() => {{\n{code}}})()</script>")


def build_explorer(explorer_data: ExplorerData) -> Widget:
    """Serialize `explorer_data` for explorer.js, and return the widget."""
    first, previews = explorer_data.plots[0], explorer_data.previews
    plots = [replace(each, focus=()) for each in explorer_data.plots]  # The page applies the focus.
    images, layers = [], []
    for name, (title, values) in explorer_data.layers.items():
        low, high = (
            (0, 1) if name in ("confidence", "extrapolation") else _compute_finite_range(values)
        )
        images.append(
            np.nan_to_num((values - low) / (high - low) * (MISSING_BYTE - 1), nan=MISSING_BYTE)
        )
        if name != "extrapolation":
            layers.append({"name": name, "title": title, "low": low, "high": high})
    other_zones = [
        plot_data.class_indices
        if plot_data.other_class_indices is None
        else plot_data.other_class_indices
        for plot_data in explorer_data.plots
    ]
    arrays: dict[str, Any] = explorer_data.arrays | {
        "images": np.round(images).astype(np.uint8),
        "zones": np.array(
            [plot_data.class_indices for plot_data in explorer_data.plots], np.uint16
        ),
        "others": np.array(other_zones, np.uint16),
    }

    colormap = mpl.colormaps["viridis"].resampled(MISSING_BYTE)(
        np.arange(MISSING_BYTE), bytes=True
    )[:, :3]
    steps = zip(explorer_data.step_names, plots, explorer_data.sample_tables, strict=True)
    data = explorer_data.metadata | {
        "shape": first.class_indices.shape,
        "extent": first.extent,
        "classes": first.classes,
        "needsZoneLabels": first.needs_zone_labels,
        "listedClasses": sorted({index for each in plots for index in each.listed_classes}),
        "focus": first.focus,
        "colors": (255 * assign_class_colors(plots)).astype(int).tolist(),
        "palette": (255 * get_class_colors(MAX_LEGEND_CLASSES)).astype(int).tolist(),
        "previews": None if previews is None else _encode_previews(previews),
        "hasThumbnails": previews is not None and previews.ndim > 1,
        "colormap": np.vstack([colormap, [200, 200, 200]]).tolist(),
        "images": list(explorer_data.layers),
        "layers": layers,
        "nSamples": len(first.embedding),
        "index": [str(name) for name in explorer_data.sample_tables[0].index],
        "steps": [_serialize_step(*step, explorer_data.sample_indices) for step in steps],
        "markNames": [ERROR_MARK, FLIP_MARK, MISDRAWN_MARK],
        "types": {name: f"{array.dtype.name.title()}Array" for name, array in arrays.items()},
    }
    binary = {name: array.tobytes() for name, array in arrays.items()}
    return build_widget(Path(__file__).with_suffix(".js"), data, **binary)


def _encode_previews(previews: np.ndarray) -> list[str]:
    batches = [previews[rows] for rows in make_batch_slices(len(previews), 1, 64)]
    encoded = map_in_threads(lambda batch: list(map(encode_preview, batch)), batches, "Previews")
    return [preview for batch in encoded for preview in batch]


def encode_preview(preview: str | np.ndarray) -> str:
    """Return a truncated text, or a thumbnail as a base64-encoded WebP file."""
    if isinstance(preview, str):
        return preview[:MAX_TEXT_LENGTH] + "…" * (len(preview) > MAX_TEXT_LENGTH)
    file, is_small = io.BytesIO(), preview.size <= MAX_LOSSLESS_VALUES
    image = Image.fromarray(preview[..., 0] if preview.shape[2] == 1 else preview)
    image.save(file, "webp", lossless=is_small, quality=10 if is_small else 75, method=1)
    return base64.b64encode(file.getvalue()).decode()


def _serialize_step(
    name: str, plot_data: PlotData, sample_table: pd.DataFrame, sample_indices: np.ndarray
) -> dict[str, Any]:
    """Serialize one map's sample positions, marks, formatted predictions and zone labels."""
    predictions = sample_table.drop(columns=["x", "y"])
    predictions["margin"] = predictions["margin"].map("{:.3g}".format)
    predictions["confidence"] = predictions["confidence"].map("{:.2f}".format)
    texts = predictions.astype(str).astype(object).where(predictions.notna(), "")
    return {
        "name": name,
        "points": plot_data.points[sample_indices].tolist(),
        "dots": plot_data.dot_indices[sample_indices].tolist(),
        "counts": plot_data.count_coincident()[sample_indices].tolist(),
        "markCounts": {
            mark: plot_data.count_coincident(mask)[sample_indices].tolist()
            for mark, mask in plot_data.marks.items()
        },
        "classIndices": plot_data.sample_class_indices[sample_indices].tolist(),
        "marks": {mark: mask[sample_indices].tolist() for mark, mask in plot_data.marks.items()},
        "predictions": texts.to_dict("list"),
        "isComparison": plot_data.other_class_indices is not None,
        "zoneLabels": [
            (
                index,
                wrap_label(truncate_label(plot_data.classes[index], 36), 12, 4),
                points.round(3).tolist(),
            )
            for index, points in plot_data.find_label_positions().items()
        ],
    }


def _compute_finite_range(values: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of the finite `values`, widened to 1 if they are equal."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    return low, high if high > low else low + 1
