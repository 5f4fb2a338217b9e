"""Static and interactive 3-D figures of backprojected surfaces in the unit cube."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LightSource
from matplotlib.patches import Patch
from mpl_toolkits.mplot3d.art3d import Poly3DCollection
from planewise.book.figures.maps import create_narrow_panels

import planewise as pw
from planewise.book import get_display_name
from planewise.plotting.explorer import Widget, build_widget
from planewise.plotting.style import MUTED_COLOR, create_panels, get_class_colors

BOUNDARY_COLOR = np.array([150, 120, 80])
SURFACE_RESOLUTION, MESH_RESOLUTION, VOXEL_RESOLUTION = 60, 26, 12


def build_geometry(
    decision_map: pw.DecisionMap, zones: np.ndarray, features: Iterable[str]
) -> dict[str, Any]:
    """Collect a map's surface and samples, and the subsampled true boundary and `zones`."""
    coarse = decision_map.window(resolution=SURFACE_RESOLUTION)
    vertices, triangles = _build_boundary_mesh(zones)
    voxels = np.meshgrid(*[_select_even_indices(len(zones), VOXEL_RESOLUTION)] * 3, indexing="ij")
    return {
        "surface": _backproject_grid(coarse),
        "classIndices": coarse.class_indices,
        "samples": decision_map.X,
        "sampleClassIndices": np.searchsorted(decision_map.classes, decision_map.y),
        "classes": decision_map.classes.astype(str),
        "features": np.array([name.removesuffix(" (cm)") for name in features]),  # scaled: no unit
        "vertices": vertices,
        "triangles": triangles,
        "voxels": (np.stack(voxels, axis=-1).reshape(-1, 3) + 0.5) / len(zones),
        "voxelClassIndices": zones[tuple(voxels)].ravel(),
    }


def _select_even_indices(length: int, count: int) -> np.ndarray:
    """Return up to `count` evenly spaced indices below `length`."""
    return np.unique(np.linspace(0, length - 1, count).round().astype(int))


def _backproject_grid(decision_map: pw.DecisionMap) -> np.ndarray:
    return decision_map.backproject(decision_map.points).reshape(
        *decision_map.class_indices.shape, 3
    )


def _build_boundary_mesh(zones: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices and triangles of the boundaries between `zones`."""
    from skimage.measure import marching_cubes

    indices = _select_even_indices(len(zones), MESH_RESOLUTION)
    coarse = zones[np.ix_(indices, indices, indices)]
    vertices, triangles = np.zeros((0, 3)), np.zeros((0, 3), int)
    for class_index in np.unique(coarse)[:-1]:
        corners, faces, *_ = marching_cubes(coarse == class_index, 0.5)
        triangles = np.vstack([triangles, faces + len(vertices)])
        vertices = np.vstack([vertices, corners])
    return (np.interp(vertices, np.arange(len(indices)), indices) + 0.5) / len(zones), triangles


def build_scene_widget(scenes: pd.DataFrame) -> Widget:
    """Build one interactive scene, with menus for the classifier and the method."""
    from plotly.offline import get_plotlyjs

    problems = []
    iris_first = scenes.sort_values("dataset", ascending=False, kind="stable")
    for (dataset, classifier), rows in iris_first.groupby(["dataset", "classifier"], sort=False):
        geometries = [
            {name: _to_json_list(array) for name, array in item.items()}
            for item in rows["geometry"]
        ]
        surfaces = [
            {name: item.pop(name) for name in ("surface", "classIndices")} for item in geometries
        ]
        title = f"{get_display_name(dataset)}: {get_display_name(classifier)}"
        problems.append(geometries[0] | {"title": title, "surfaces": surfaces})
    data = {
        "problems": problems,
        "methods": [get_display_name(method) for method in scenes["method"].unique()],
        "boundaryColor": BOUNDARY_COLOR.tolist(),
        "colors": (255 * get_class_colors(12)).astype(int).tolist(),
    }
    return build_widget(Path(__file__).with_name("scene.js"), data, plotly=get_plotlyjs().encode())


def _to_json_list(array: np.ndarray) -> list[Any]:
    """Convert `array` for JSON. 3-D points become one list per axis, as plotly expects."""
    is_points = array.ndim > 1 and array.shape[-1] == 3
    return (np.moveaxis(array.round(3), -1, 0) if is_points else array).tolist()


def tabulate_scenes(scenes: pd.DataFrame) -> pd.DataFrame:
    """Tabulate each scene's samples, boundary vertices, and surface grid at half resolution."""
    tables = []
    for scene in scenes.itertuples():
        geometry = scene.geometry
        parts = {
            "surface": (geometry["surface"][::2, ::2], geometry["classIndices"][::2, ::2].ravel()),
            "sample": (geometry["samples"], geometry["sampleClassIndices"]),
            "boundary": (geometry["vertices"], None),
        }
        keys = {"dataset": scene.dataset, "classifier": scene.classifier, "method": scene.method}
        for kind, (points, class_indices) in parts.items():
            table = pd.DataFrame(points.reshape(-1, 3), columns=["x", "y", "z"]).round(3)
            tables.append(table.assign(**keys, kind=kind, class_index=class_indices))
    return pd.concat(tables)


def plot_scenes(scenes: pd.DataFrame) -> None:
    """Plot the surface and the samples of each scene, side by side."""
    axes_options = {"projection": "3d", "computed_zorder": False}
    figure, (axes,) = create_narrow_panels(1, len(scenes), 2.6, subplot_kw=axes_options)
    for ax, scene in zip(axes, scenes.itertuples(), strict=True):
        _draw_scene(ax, scene.geometry)
        ax.set_title(get_display_name(scene.method), pad=0)
        ax.patch.set_visible(False)  # It would cover the last label of the previous panel.
    classes = scene.geometry["classes"]
    colors = zip(classes, get_class_colors(len(classes)), strict=True)
    handles = [Patch(color=color, label=name) for name, color in colors]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(classes))


def _draw_scene(ax: Any, geometry: dict[str, Any]) -> None:
    palette = get_class_colors(len(geometry["classes"]))
    surface, class_indices = geometry["surface"][::2, ::2], geometry["classIndices"][::2, ::2]
    corners = [surface[:-1, :-1], surface[1:, :-1], surface[1:, 1:], surface[:-1, 1:]]
    faces = np.stack(corners, axis=2).reshape(-1, 4, 3)
    normals = np.cross(faces[:, 2] - faces[:, 0], faces[:, 3] - faces[:, 1])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-300
    face_colors = 0.25 + 0.75 * palette[class_indices[:-1, :-1].ravel()]
    face_colors *= 0.65 + 0.35 * np.abs(normals @ LightSource(300, 50).direction)[:, None]
    ax.add_collection3d(
        Poly3DCollection(faces, facecolors=face_colors, linewidths=0, antialiased=False)
    )
    marker_style = {"edgecolors": "k", "linewidths": 0.2, "depthshade": False, "zorder": 5}
    ax.scatter(
        *geometry["samples"].T, s=4, c=palette[geometry["sampleClassIndices"]], **marker_style
    )
    ax.set(xlim=(0, 1), ylim=(0, 1), zlim=(0, 1))
    ax.view_init(20, -32)
    _label_feature_axes(ax, geometry["features"])


def plot_steered_surfaces(
    linear_map: pw.DecisionMap,
    steered_maps: Mapping[str, pw.DecisionMap],
    sample: np.ndarray,
    features: Iterable[str],
) -> None:
    """Plot `linear_map` with each of `steered_maps`. The first passes through `sample`."""
    figure, (axes,) = create_panels(1, len(steered_maps), 2.9, subplot_kw={"projection": "3d"})
    for ax, (title, steered_map) in zip(axes, steered_maps.items(), strict=True):
        for decision_map, color, label in [
            (linear_map, MUTED_COLOR, "as fitted"),
            (steered_map, "C0", "steered"),
        ]:
            ax.plot_wireframe(
                *np.moveaxis(_backproject_grid(decision_map), -1, 0),
                color=color,
                lw=0.4,
                label=label,
            )
        ax.view_init(14, -160)
        ax.set_title(title)
        _label_feature_axes(ax, features)
    axes[0].scatter(*sample, color="C5", s=25, label="the sample")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)


def _label_feature_axes(ax: Any, features: Iterable[str]) -> None:
    for axis, name in zip([ax.xaxis, ax.yaxis, ax.zaxis], features, strict=True):
        axis.set_ticks([])
        axis.set_label_text(name.removesuffix(" (cm)"))
        axis.labelpad = -14
