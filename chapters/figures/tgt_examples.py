"""Figures of the chapter that introduces TGT."""

import numpy as np
from planewise.book.figures.tgt import (
    AXIS_LABELS,
    OTHER_COLOR,
    SOLVER_LABELS,
    SOURCE_COLOR,
    TARGET_COLOR,
    add_figure_legend,
    create_narrow_panels,
    plot_translation,
)

from planewise.book import get_display_name
from planewise.plotting.style import MUTED_COLOR, PALETTE, TEXT_COLOR

SOLVERS = ["their solver", "mean difference", "default solver", "default solver, no bounds"]


def draw_arrow(ax, start, end, text, color=TEXT_COLOR, linestyle="-"):
    """Draw an arrow with `text` at its midpoint."""
    style = {"arrowstyle": "-|>", "color": color, "linewidth": 1.4, "linestyle": linestyle}
    ax.annotate("", end, start, arrowprops=style)
    box = {"boxstyle": "round,pad=0.15", "color": "white", "alpha": 0.85}
    ax.text(*(start + end) / 2, text, color=color, ha="center", va="center", bbox=box)


def plot_example(table):
    """Plot one translation in two features of the data space, and in the embedding."""
    _, [[data, plane]] = create_narrow_panels(1, 2, 3.1)
    features = ["feature 1", "feature 3"]
    plot_translation(data, table, features)
    start, end = table.groupby("role")[features].mean().loc[["source", "target"]].to_numpy()
    draw_arrow(data, start, end, "mean difference", "#555555", "--")
    data.set(title="Data space", xlabel="feature 1", ylabel="feature 3 (nearly ignored)")
    plot_translation(plane, table)
    plane.set_title("Embedding")
    add_figure_legend(plane)


def plot_definitions():
    """Illustrate composition through a reference group, and correctness and coverage."""
    _, [[compose, score]] = create_narrow_panels(1, 2, 2.8)
    reference, a, b = corners = np.array([[0, 0], [1, 2.4], [4, 1.2]])
    colors = [OTHER_COLOR, SOURCE_COLOR, TARGET_COLOR]
    compose.scatter(*corners.T, s=260, color=colors, alpha=0.6, linewidths=0)
    compose.text(0.1, -0.55, "reference", ha="center")
    compose.text(1, 2.8, "group a", ha="center")
    compose.text(4, 0.6, "group b", ha="center")
    draw_arrow(compose, reference, a, "δa", "#555555")
    draw_arrow(compose, reference, b, "δb", "#555555")
    draw_arrow(compose, a, b, "δb − δa")
    compose.set(xlim=(-0.8, 4.8), ylim=(-0.7, 3.1), xlabel="feature 1", ylabel="feature 2")
    compose.set_title("Composition")

    target = np.array([[0, 0], [0.7, 0.5], [1.6, 0], [3.2, 0.4]])
    translated = np.array([[0.2, 0.3], [0.4, 0.1], [0.9, 0.3]])
    radius, angles = 0.55, np.linspace(0, 2 * np.pi, 60)
    circle = radius * np.column_stack([np.cos(angles), np.sin(angles)])
    for center in target:
        [disc] = score.fill(*(center + circle).T, color=TARGET_COLOR, alpha=0.2, linewidth=0)
    disc.set_label("within ε of the target")
    score.scatter(*target.T, color=TARGET_COLOR, label="target")
    score.scatter(*translated.T, color=TEXT_COLOR, marker="+", label="translated")
    is_near = np.linalg.norm(translated[:, None] - target, axis=2) <= radius
    correctness, coverage = is_near.any(axis=1).mean(), is_near.any(axis=0).mean()
    score.set(title=f"Correctness {correctness:.2f}, coverage {coverage:.2f}", **AXIS_LABELS)
    score.set_aspect("equal", "datalim")
    add_figure_legend(score)


def plot_explanation(explanation, table, source, target):
    """Plot the translation from `source` to `target` in the embedding, and its amounts as bars."""
    _, [[plane, bars]] = create_narrow_panels(1, 2, 3, width_ratios=[1, 1.25])
    plot_translation(plane, table)
    explanation.plot(source, target, ax=bars)
    bars.set_yticks(
        bars.get_yticks(),
        [label.get_text().replace(" ", "\n", 1) for label in bars.get_yticklabels()],
    )
    add_figure_legend(plane)


def plot_checks(proxy, planted):
    """Plot each run of both checks. Each table has a column for each solver."""
    _, [axes] = create_narrow_panels(1, 2, 2.9, sharey=True)
    _plot_runs(axes[0], proxy, color=TEXT_COLOR)
    axes[0].set(title="Feature or noisy copy", xlabel="fraction of the weight on x0")
    for (dataset, runs), color in zip(planted.groupby("dataset"), PALETTE, strict=False):
        _plot_runs(axes[1], runs, color=color, label=get_display_name(dataset))
    axes[1].set(title="Planted shift", xlabel="fraction recovered")
    axes[1].text(0.5, 2, "not run", color="#555555", ha="center", va="center")
    for ax in axes:
        ax.axvline(1, color=MUTED_COLOR, linewidth=0.8, zorder=0)
    axes[0].set_yticks(range(len(SOLVERS)), [SOLVER_LABELS.get(name, name) for name in SOLVERS])
    axes[0].set_ylim(len(SOLVERS) - 0.5, -0.5)
    add_figure_legend(axes[1])


def _plot_runs(ax, table, **style):
    jitter = np.linspace(-0.3, 0.3, len(table) + 2)[1:-1, None]
    positions = np.arange(len(SOLVERS)) + jitter
    ax.scatter(table.reindex(columns=SOLVERS), positions, s=14, alpha=0.7, linewidths=0, **style)
