"""The matplotlib style, colors, legend layout and font fallback that all figures share."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from cycler import cycler
from matplotlib import font_manager
from matplotlib import pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.legend import Legend
from matplotlib.text import Text
from mpl_toolkits.axes_grid1 import axes_size, make_axes_locatable
from skimage.color import rgb2lab

from planewise.plotting.data import MAX_LEGEND_CLASSES, PlotData

OKABE_ITO = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"]
TOL_MUTED = ["#332288", "#882255", "#999933", "#44AA99", "#777777"]
PALETTE = OKABE_ITO + TOL_MUTED
#: Class colors. Their hues differ, so a pale zone still matches its own legend entry.
CLASS_COLORS = [
    *("#0868D0", "#F08C00", "#009E60", "#E83CB0", "#00C8E0", "#D81818"),
    *("#E8DC00", "#6A1CC8", "#70400C", "#404850", "#70D810", "#780040"),
]
TEXT_COLOR, MUTED_COLOR = "#222222", "#8a8a8a"
UNFOCUSED_COLOR = 0.8  # The gray level of classes outside the focus.
FIGURE_WIDTH = 7.5  # The width of the book's text column, in inches.
MAX_LEGEND_FRACTION = 0.4  # Of the combined width of a plot and its legend.

STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED_COLOR,
    "axes.titlesize": 10,
    "axes.formatter.use_mathtext": False,
    "font.size": 9,
    "text.color": TEXT_COLOR,
    "text.parse_math": False,  # A column named $x$ is literal text.
    "legend.frameon": False,
    "image.cmap": "viridis",
    "figure.constrained_layout.use": True,
}


def use_style[**P, R](draw: Callable[P, R]) -> Callable[P, R]:
    """Decorate `draw` to run under STYLE, and restore the caller's rcParams afterwards."""

    @functools.wraps(draw)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        with mpl.rc_context(STYLE):
            result = draw(*args, **kwargs)
            is_interactive = mpl.is_interactive()
        # A notebook's first figure enables interactive mode, which later figures need to be shown.
        mpl.interactive(is_interactive)
        if isinstance(result, Artist):
            add_fallback_fonts(result)
        return result

    return wrapper


def create_panels(
    rows: int = 1, columns: int = 1, height: float = 3.2, **options: Any
) -> tuple[Figure, np.ndarray]:
    """Create a figure of FIGURE_WIDTH by `height` inches, and return it with its 2-D axes array."""
    return plt.subplots(rows, columns, figsize=(FIGURE_WIDTH, height), squeeze=False, **options)


def get_class_colors(n_classes: int) -> np.ndarray:
    """Return `n_classes` distinct RGB colors, as an array of shape (n_classes, 3)."""
    colors = mpl.colors.to_rgba_array(CLASS_COLORS[:n_classes])[:, :3]
    if n_classes <= len(CLASS_COLORS):
        return colors
    # Farthest-point sampling of the RGB cube, without colors that are too pale for a zone.
    candidates = np.indices((9, 9, 9)).reshape(3, -1).T / 8
    candidates = np.vstack([colors, candidates[candidates.min(axis=1) < 0.4]])
    distances, selected = _compute_color_distances(candidates), list(range(len(colors)))
    while len(selected) < min(n_classes, len(candidates)):
        selected.append(int(distances[selected].min(axis=0).argmax()))
    return np.resize(candidates[selected], (n_classes, 3))


def assign_class_colors(plots: Sequence[PlotData]) -> np.ndarray:
    """Return the RGB color of each class. Of many classes, only distant zones share a color."""
    first = plots[0]
    listed = sorted({index for each in plots for index in each.listed_classes})
    if first.focus and len(listed) > MAX_LEGEND_CLASSES:
        listed = list(first.focus)
    colors = np.full((len(first.classes), 3), UNFOCUSED_COLOR)
    palette = get_class_colors(min(len(listed), MAX_LEGEND_CLASSES))
    colors[listed] = (
        palette if len(palette) == len(listed) else palette[_color_graph(plots, listed)]
    )
    colors[~first.is_in_focus(np.arange(len(colors)))] = UNFOCUSED_COLOR
    return colors


def compute_zone_color(color: np.ndarray, confidence: Any = 1) -> np.ndarray:
    """Blend `color` with white by `confidence`. explorer.js has the same formula."""
    return 1 - (0.2 + 0.4 * confidence) * (1 - color)


def _compute_color_distances(colors: np.ndarray) -> np.ndarray:
    """Compute the CIELAB distances between the zone colors of `colors`."""
    lab = rgb2lab(compute_zone_color(colors))
    return np.linalg.norm(lab[:, None] - lab, axis=2)


def _color_graph(plots: Sequence[PlotData], class_indices: list[int]) -> np.ndarray:
    """Greedily select for each class the color index that is farthest from adjacent zones'."""
    is_adjacent = np.zeros((len(plots[0].classes),) * 2, bool)
    for image in (view for each in plots for view in (each.class_indices, each.class_indices.T)):
        is_adjacent[image[1:], image[:-1]] = is_adjacent[image[:-1], image[1:]] = True
    is_adjacent = is_adjacent[np.ix_(class_indices, class_indices)]
    distances = _compute_color_distances(get_class_colors(MAX_LEGEND_CLASSES))
    selected, use_counts = np.full(len(class_indices), -1), np.zeros(len(distances))
    for zone in np.argsort(-is_adjacent.sum(axis=1), kind="stable"):
        nearest = distances[selected[is_adjacent[zone] & (selected >= 0)]].min(axis=0, initial=35)
        selected[zone] = np.argmax(nearest - use_counts / len(selected))
        use_counts[selected[zone]] += 1
    return selected


def wrap_label(name: str, width: int, line_count: int) -> str:
    """Break `name` at spaces, hyphens or underscores into at most `line_count` lines."""
    pattern = rf".{{1,{width}}}(?:[ _-]|$)|.{{1,{width}}}"
    lines = [line.strip() for line in re.findall(pattern, " ".join(name.split()))]
    return "\n".join(lines[:line_count]) + "…" * (len(lines) > line_count)


def truncate_label(name: Any, width: int = 28) -> str:
    """Format `name` on one line of at most `width` characters, eliding its middle."""
    text = " ".join(str(name).split())
    if len(text) <= width:
        return text
    return f"{text[: width // 2]}…{text[1 - (width + 1) // 2 :]}"


def add_side_legend(ax: Axes, handles: Sequence[Artist]) -> Legend:
    """Add a legend right of `ax`, within its original bounds, in the largest font that fits."""
    bounds = ax.get_position(original=True).transformed(ax.figure.transSubfigure)
    for font_size in (9, 8, 7, 6, 5, 4):
        entries_per_column = max(1, int(bounds.height / ax.figure.dpi * 72 / (1.6 * font_size)) - 1)
        legend = ax.legend(
            handles=handles,
            loc="upper left",
            bbox_to_anchor=(1, 1),
            ncols=-(-len(handles) // entries_per_column),
            fontsize=font_size,
            handlelength=1.2,
            handletextpad=0.4,
            columnspacing=0.8,
        )
        add_fallback_fonts(legend)
        if legend.get_window_extent().width < MAX_LEGEND_FRACTION * bounds.width:
            break
    shrink_axes_for(ax, legend)
    return legend


def shrink_axes_for(ax: Axes, artist: Artist) -> None:
    """Narrow `ax` by the width that `artist` extends beyond its right edge."""
    add_fallback_fonts(artist)
    ax.apply_aspect()
    extent: Any = artist.get_tightbbox()
    overhang = (extent.x1 - ax.bbox.x1) / ax.figure.dpi
    divider = make_axes_locatable(ax)
    divider.set_horizontal([axes_size.Scaled(1), axes_size.Fixed(overhang + 0.02)])
    ax.set_axes_locator(divider.new_locator(0, 0))
    ax.set_anchor("N")


def add_fallback_fonts(artist: Artist) -> None:
    """Add installed fonts as fallbacks for the glyphs that the texts of `artist` lack."""
    for text in artist.findobj(Text):
        characters = {
            character
            for character in text.get_text()
            if character.isprintable() and character > "~"
        }
        if characters:
            supported = _read_code_points(font_manager.findfont(text.get_fontproperties()))
            fallbacks = [
                _find_font_family(character)
                for character in sorted(characters)
                if ord(character) not in supported
            ]
            text.set_fontfamily(
                list(dict.fromkeys([*text.get_fontfamily(), *filter(None, fallbacks)]))
            )


def _find_font_family(character: str) -> str | None:
    for font in font_manager.fontManager.ttflist:
        # The Last Resort font has a placeholder glyph for every character.
        is_regular = font.style == "normal" and not font.name.startswith("Last Resort")
        if is_regular and ord(character) in _read_code_points(font.fname):
            return font.name
    return None


@functools.cache
def _read_code_points(path: str) -> frozenset[int]:
    try:
        return frozenset(FT2Font(path).get_charmap())
    except (OSError, RuntimeError):  # matplotlib's font cache can list a deleted file.
        return frozenset()
