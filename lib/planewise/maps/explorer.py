"""Reduction of maps to the arrays of the explorer's page."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from planewise.maps.codec import SampleCodec, compress_pixels, create_codec
from planewise.maps.display import build_plot_data, find_classes, is_sample_in_focus, list_classes
from planewise.maps.grid import WIDE_FEATURE_COUNT
from planewise.maps.layers import LAYERS, get_layer_title
from planewise.models import copy_rows
from planewise.neighbors import find_nearest_neighbors
from planewise.parallel import show_progress
from planewise.plotting.data import ExplorerData, PlotData
from planewise.validation import InputError, validate_choice

if TYPE_CHECKING:
    from planewise.maps.map import DecisionMap
    from planewise.plotting.explorer import Widget


# Limits that keep the explorer's page under about 5 MB.
EXPLORER_RESOLUTION = 160
WIDE_RESOLUTION = 64  # For wide samples, whose layers are expensive.
MAX_FAMILY_SIZE = 21
MAX_SAMPLES = 5000
MAX_SAMPLE_BYTES = 1_000_000
MAX_PREVIEW_BYTES = 2_500_000
MAX_INDEXED_SAMPLES = 50_000  # Samples that can be looked up, even if they are not displayed.
NEIGHBOR_COUNT = 4
MAX_NEIGHBOR_QUERIES = 30_000  # Over all maps of a family.
MAX_NEIGHBOR_OPERATIONS = 1.2e10
COARSE_LAYERS, COARSE_RESOLUTION = ("dimension", "boundary"), 40  # If no synthetic sample is shown.


def build_map_explorer(
    family: Mapping[Any, DecisionMap],
    layers: Sequence[str],
    image: Sequence[int] | None,
    focus: Any,
) -> Widget:
    """Implement `DecisionMap.explore`."""
    from planewise.plotting.explorer import build_explorer

    maps = []
    for each in family.values():
        is_wide = each.space.feature_count > WIDE_FEATURE_COUNT
        grid = each.grid.limit_resolution(WIDE_RESOLUTION if is_wide else EXPLORER_RESOLUTION)
        maps.append(each if grid == each.grid else each.window(resolution=grid.shape))
    if len(maps) > MAX_FAMILY_SIZE or len({(each.grid, len(each.samples)) for each in maps}) > 1:
        raise InputError(
            f"A family is at most {MAX_FAMILY_SIZE} maps of the same rows, window and resolution."
        )
    names = {"confidence", *(validate_choice("layer", name, LAYERS) for name in layers)}
    codec, classes = create_codec(maps[0], image), list_classes(maps)
    indices = () if focus is None else find_classes("focus", focus, classes)
    # A sample is marked as misdrawn by the pixel that the page shows under it.
    pixels = [each.grid.find_pixels(each.embedding) for each in maps]
    plots = []
    for each, sample_pixels in zip(maps, pixels, strict=True):
        mask = each.class_indices.ravel()[sample_pixels] != each.samples.predictions.class_indices
        data = build_plot_data(each, classes, samples=True, misdrawn=mask)
        plots.append(replace(data, focus=indices))
    rows, previews = _select_samples(maps[0], plots[0], codec), maps[0].samples.previews

    subsampled = [_subsample_fitted(each) for each in maps]
    has_probabilities = all(each.has_probabilities for each in maps)
    images = {
        name: (
            get_layer_title(name, has_probabilities),
            np.stack([_compute_layer(m, name, is_coarse=codec is None) for m in subsampled]),
        )
        for name in show_progress([name for name in LAYERS if name in names], "Layers")
    }
    tables = [each.rows for each in maps]
    arrays = _find_pixel_neighbors(maps, rows, MAX_NEIGHBOR_OPERATIONS / (10 if codec else 1))
    arrays["pixels"] = np.array(pixels, np.uint16)[:, rows]
    arrays["predicted"] = np.array(
        [
            pd.Index(classes, dtype=object).get_indexer(m.predictions[rows].astype(object))
            for m in maps
        ],
        np.int32,
    )
    omitted = np.delete(np.arange(len(tables[0])), rows)[:MAX_INDEXED_SAMPLES]
    arrays["omitted"] = np.array(pixels, np.uint16)[0, omitted]
    metadata = {
        "hasProbabilities": has_probabilities,
        "omittedIndex": [str(name) for name in tables[0].index[omitted]],
    }
    if codec:
        arrays |= {"values": codec.encode_samples(maps[0], rows), **compress_pixels(maps, codec)}
    explorer_data = ExplorerData(
        plots=plots,
        step_names=[str(name) for name in family],
        layers=images,
        sample_tables=[table.iloc[rows] for table in tables],
        sample_indices=rows,
        previews=None if previews is None else previews[rows],
        metadata=metadata | (codec.to_dict() if codec else {}),
        arrays=arrays,
    )
    return build_explorer(explorer_data)


def _compute_layer(decision_map: DecisionMap, name: str, *, is_coarse: bool) -> np.ndarray:
    if not (is_coarse and name in COARSE_LAYERS):
        return decision_map.layer(name)
    grid = decision_map.grid.limit_resolution(COARSE_RESOLUTION)
    values = decision_map.window(resolution=grid.shape).layer(name).ravel()
    return (grid.compute_interpolation(decision_map.points) @ values).reshape(
        decision_map.grid.shape
    )


def _find_pixel_neighbors(
    maps: list[DecisionMap], rows: np.ndarray, max_operations: float
) -> dict[str, np.ndarray]:
    """Find the `rows` nearest to each pixel in feature space, on the finest affordable grid."""
    query_cost = max(1, len(rows)) * (maps[0].space.feature_count + 50)  # Selection costs about 50.
    query_count = min(MAX_NEIGHBOR_QUERIES, max_operations / query_cost) / len(maps)
    grid, neighbors = maps[0].grid.limit_resolution(max(8, int(np.sqrt(query_count)))), []
    for each in maps if len(rows) else []:
        features = each.space.transform(copy_rows(each.samples.inputs, rows))
        count, queries = min(NEIGHBOR_COUNT, len(rows)), each.surface.inverse(grid.points)
        neighbors.append(find_nearest_neighbors(features, count, queries)[0].T)
    return {"neighbors": np.array(neighbors, np.uint16), "search": np.array(grid.shape, np.int32)}


def _subsample_fitted(decision_map: DecisionMap) -> DecisionMap:
    """Reduce the fitted samples to `MAX_SAMPLES` random ones and the embedding's extremes."""
    embedding = decision_map.surface.embedding
    if len(embedding) <= MAX_SAMPLES:
        return decision_map
    rows = np.random.default_rng(0).permutation(len(embedding))[:MAX_SAMPLES]
    rows = np.union1d(rows, [embedding.argmin(axis=0), embedding.argmax(axis=0)])
    surface = replace(decision_map.surface, embedding=embedding[rows])
    fitted_samples = decision_map.fitted_samples.select_rows(rows)
    return replace(decision_map, surface=surface, fitted_samples=fitted_samples)


def _select_samples(
    decision_map: DecisionMap, data: PlotData, codec: SampleCodec | None
) -> np.ndarray:
    """Select as many visible samples as fit the page: marked ones first, by increasing margin.

    Samples in focus have priority, and then marked ones for half of the page.
    """
    from planewise.plotting.explorer import encode_preview

    visible = np.flatnonzero(decision_map.grid.contains_points(data.embedding))
    order, previews = np.random.default_rng(0).permutation(visible), decision_map.samples.previews
    if len(order) == 0:
        return order
    probe, load = order[:50], 1e-9  # `load` is the probe's fraction of the size limit.
    if codec:
        load += (
            len(zlib.compress(codec.encode_samples(decision_map, probe).tobytes()))
            / MAX_SAMPLE_BYTES
        )
    if previews is not None:
        encoded = "".join(map(encode_preview, previews[probe])).encode(errors="replace")
        load += len(zlib.compress(encoded)) / MAX_PREVIEW_BYTES
    count = int(np.clip(len(probe) / load, 1, MAX_SAMPLES))
    is_marked = np.any(list(data.marks.values()), axis=0)
    has_priority = is_marked[order] & (is_marked[order].cumsum() <= count / 2)
    is_in_focus = is_sample_in_focus(decision_map, data)[order]
    rows = order[np.lexsort([~has_priority, ~is_in_focus])][:count]
    return rows[np.lexsort([decision_map.samples.predictions.margins[rows], ~is_marked[rows]])]
