"""Group membership: parsed from labels, or found by clustering an embedding."""

from collections.abc import Collection, Hashable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from planewise.outliers import find_outlier_samples
from planewise.parallel import limit_to_one_thread, show_progress
from planewise.tables import as_matrix
from planewise.validation import InputError, validate_integer

MAX_GROUPS = 100
NOISE_LABELS = (-1, -2, -3)  # HDBSCAN's labels for noise, infinite values and missing values.
MIN_RATING_FRACTION = 0.02  # Beside -1, a label -2 of this frequency indicates a rating scale.


def read_groups(
    groups: Any, n_rows: int, known: Collection[Hashable] | None = None
) -> dict[Any, np.ndarray]:
    """Return each group's sample indices, in order of first appearance.

    `groups` holds `n_rows` labels, or maps names to indices. Samples with a missing label or a
    noise label are in no group. If the group names are `known`, they are never read as noise.
    """
    if isinstance(groups, Mapping):
        members = {name: _validate_indices(name, rows, n_rows) for name, rows in groups.items()}
    else:
        members = _group_by_label(groups, n_rows)
        for name in _find_noise_labels(members, n_rows, known):
            del members[name]
    if not 2 <= len(members) <= MAX_GROUPS:
        raise InputError(
            f"groups must define 2 to {MAX_GROUPS} groups besides noise (-1); got {len(members):,}."
        )
    return members


def sort_group_names(names: Collection[Any]) -> list[Any]:
    """Sort numeric names by value, followed by the other names as strings."""
    return sorted(names, key=lambda name: (0, name) if isinstance(name, Real) else (1, str(name)))


def find_groups(
    embedding: ArrayLike, n_groups: int | None = None, random_state: int = 0
) -> np.ndarray:
    """Partition an embedding by k-means.

    k-means partitions any distribution, even a single Gaussian, so the result is no evidence of
    clusters. Outliers, if fewer than ten, are excluded from the fit and join the nearest group.

    Parameters
    ----------
    embedding : table of shape (n_samples, n_components)
    n_groups : int, default=None
        None selects the count from 2 to 8 with the highest silhouette score.
    random_state : int, default=0

    Returns
    -------
    ndarray of int, of shape (n_samples,)
        Each sample's group. Groups are numbered by decreasing size.

    Examples
    --------
    >>> import planewise as pw
    >>> pw.find_groups([[0, 0], [9, 9], [0, 1], [1, 0], [9, 8]]).tolist()
    [0, 1, 0, 0, 1]
    """
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score

    random_state = validate_integer("random_state", random_state, 0, 2**32 - 1)
    points = as_matrix(embedding, "embedding")
    is_inlier = ~find_outlier_samples(points)
    inliers = points[is_inlier]
    max_count = min(len(np.unique(inliers, axis=0)), MAX_GROUPS)
    if max_count < 2:
        raise InputError("embedding must have at least 2 distinct points; all are identical.")
    counts = list(range(2, max(3, min(9, max_count))))
    if n_groups is not None:
        counts = [validate_integer("n_groups", n_groups, 2, max_count)]
    subsample = np.random.default_rng(random_state).permutation(len(inliers))[:2000]

    def compute_silhouette(model: KMeans) -> float:
        labels = model.labels_[subsample]
        return silhouette_score(inliers[subsample], labels) if np.ptp(labels) else -1

    with limit_to_one_thread():  # Summation order, and so tie breaking, depends on the threads.
        models = [
            KMeans(count, n_init=10, random_state=random_state).fit(inliers)
            for count in show_progress(counts, "Finding groups")
        ]
        best = max(models, key=compute_silhouette) if len(models) > 1 else models[0]
        labels = best.predict(points)
    labels[is_inlier] = best.labels_
    size_order = np.argsort(-np.bincount(best.labels_), kind="stable")
    return np.argsort(size_order)[labels]


def _group_by_label(labels: Any, n_rows: int) -> dict[Any, np.ndarray]:
    if hasattr(labels, "to_list"):  # NumPy would convert a polars integer column with nulls.
        labels = labels.to_list()
    labels = np.ma.asarray(labels, dtype=object)
    if labels.shape != (n_rows,):
        raise InputError(
            f"groups must hold one label for each of {n_rows:,} samples; got shape {labels.shape}."
        )
    indices, names = pd.factorize(np.where(labels.mask, np.array(None), labels.data))
    if len(names) > MAX_GROUPS + len(NOISE_LABELS):
        raise InputError(f"groups must define 2 to {MAX_GROUPS} groups; got {len(names):,}.")
    python_names = pd.Series(list(names)).tolist()
    return {name: np.flatnonzero(indices == index) for index, name in enumerate(python_names)}


def _find_noise_labels(
    members: dict[Any, np.ndarray], n_rows: int, known: Collection[Hashable] | None
) -> list[Any]:
    """Return the `NOISE_LABELS` among `members`, if the other labels are integers from 0."""
    values = pd.to_numeric(pd.Series(list(members), dtype=object), errors="coerce").astype(float)
    pairs = zip(members, values, strict=True)
    noise = {name: value for name, value in pairs if value in NOISE_LABELS}
    if known is not None:
        return [name for name in noise if name not in known]
    others = values[~values.isin(NOISE_LABELS)]
    sizes = {value: len(members[name]) for name, value in noise.items()}
    is_rating = -1 in sizes and sizes.get(-2, 0) >= MIN_RATING_FRACTION * n_rows
    return list(noise) if others.min() == 0 and (others % 1 == 0).all() and not is_rating else []


def _validate_indices(name: Hashable, rows: ArrayLike, n_rows: int) -> np.ndarray:
    indices = np.asarray(rows)
    is_index_list = indices.ndim == 1 and len(indices) > 0 and indices.dtype.kind in "iu"
    if not is_index_list or indices.min() < 0 or indices.max() >= n_rows:
        raise InputError(f"groups[{name!r}] must list sample indices from 0 to {n_rows - 1:,}.")
    return indices
