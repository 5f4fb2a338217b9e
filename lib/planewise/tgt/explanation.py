"""The result of `explain_groups`."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import permutations
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from planewise.plotting.data import format_signed
from planewise.projections import Projector
from planewise.tables import FeatureSchema, align_rows, get_library
from planewise.tgt.groups import read_groups
from planewise.tgt.metrics import compute_similarity
from planewise.tgt.problem import (
    FeatureDomain,
    TranslationProblem,
    apply_stretch,
    compute_pairwise_differences,
)
from planewise.validation import InputError, validate_choice, validate_integer

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CAVEAT = "This describes the projection, not real groups or causes."
MAX_SENTENCE_WORDS = 49
N_INSUFFICIENT_FEATURES = 3  # Named in the text on a pair that is not explained.


@dataclass(frozen=True)
class AnnDataSource:
    """Which values of an AnnData are explained: its `X`, one of its `layers`, or its `raw`."""

    layer: str | None = None
    use_raw: bool = False

    def select_values(self, data: Any) -> Any:
        """Return an AnnData whose `X` holds the selected values of `data`."""
        if self.layer is None and not self.use_raw:
            return data
        if get_library(data) != "anndata":
            raise InputError(f"layer and use_raw require an AnnData; got {type(data).__name__}.")
        if self.use_raw and (self.layer is not None or data.raw is None):
            raise InputError("use_raw=True requires layer=None, and an AnnData whose `raw` is set.")
        if self.use_raw:
            values, var = data.raw.X[:], data.raw.var
        else:
            names = [name for name in data.layers if name is not None]
            values, var = data.layers[validate_choice("layer", self.layer, names)], data.var
        return type(data)(values, obs=data.obs.copy(), var=var.copy(), obsm=dict(data.obsm))


@dataclass(frozen=True, eq=False)
class Explanation:
    """Sparse translations between all pairs of groups, with their scores.

    In every method, `a` and `b` are the labels of the source and target group, and `X` is a table
    with the columns that were explained. An AnnData is read from the explained layer, or its `raw`.
    Plots draw on `ax`, or on a new figure, and return it.

    Attributes
    ----------
    members : dict
        Each group's sample indices, by name.
    features : list
    k : int or "auto"
    epsilon : float
        The matching radius, not squared.
    correctness, coverage : DataFrame of shape (n_groups, n_groups)
        Source by target.
    pairs : DataFrame
        A row for each ordered pair: its scores, its baselines, and whether it is explained.
    changes : DataFrame
        A row for each feature that a pair changes: amount, mean difference, stability, substitutes.
    curve : DataFrame
        Each pair's score, averaged over both directions, at each k that was tried.
    means : DataFrame of shape (n_groups, n_features)
    spread : Series of length n_features
        Each feature's standard deviation.
    embedding : ndarray of shape (n_samples, 2)
    left_out : int
        The number of samples in no group.
    fidelity : float or None
        The held-out R² of a surrogate.
    deltas : ndarray of shape (n_groups, n_groups, n_features)
        The translations, in the units of `X`.
    scaling : tuple of ndarray, or None
        With `stretch=True`, the scale factors and their pivots, each of the shape of `deltas`.
    projector : Projector
        The projection or its surrogate.
    """

    members: dict[Any, np.ndarray]
    features: list[Any]
    k: int | str
    epsilon: float
    correctness: pd.DataFrame
    coverage: pd.DataFrame
    pairs: pd.DataFrame
    changes: pd.DataFrame
    curve: pd.DataFrame
    means: pd.DataFrame
    spread: pd.Series
    embedding: np.ndarray
    left_out: int
    fidelity: float | None
    deltas: np.ndarray
    scaling: tuple[np.ndarray, np.ndarray] | None
    projector: Projector
    columns: FeatureSchema
    domain: FeatureDomain
    source: AnnDataSource = AnnDataSource()

    @property
    def groups(self) -> list[Any]:
        """The group names, in the order of the score tables and of `deltas`."""
        return list(self.members)

    def between(self, a: Hashable, b: Hashable) -> pd.Series:
        """Return the amounts to add to group `a`, by feature. At most k are non-zero.

        For a pair that is not explained, this is only the best translation found.
        """
        delta = self.deltas[self._get_group_index(a), self._get_group_index(b)]
        return pd.Series(delta, self.features, name=f"{a} to {b}", copy=True)

    def transform(self, X: Any) -> np.ndarray:
        """Project `X` to shape (n_samples, 2), with the explained projection or its surrogate."""
        return self.projector.transform(self.columns.to_matrix(self._select_values(X)))

    def apply(self, X: Any, a: Hashable, b: Hashable) -> Any:
        """Apply the translation from `a` to `b` to all samples of `X`.

        Returns
        -------
        table
            A copy with the type, index and columns of `X`. If a category's proportion changes, the
            fewest samples switch category. Values are clipped if the projection requires it.
            An AnnData has the result in its `X`.
        """
        pair = self._get_group_index(a), self._get_group_index(b)
        X = self._select_values(X)
        matrix = self.columns.to_matrix(X)
        if self.scaling is None:
            shifted = matrix + self.deltas[pair]
        else:
            factors, pivots = self.scaling
            shifted = apply_stretch(matrix, self.deltas[pair], factors[pair], pivots[pair])
        return self.columns.replace_values(X, self.domain.clip_values(matrix, shifted))

    def score(self, X: Any, groups: Any) -> pd.DataFrame:
        """Score the translations on other samples, such as held-out ones, at the same epsilon.

        Scores depend on density, so compare sets of similar size.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
        groups : array-like of shape (n_samples,)

        Returns
        -------
        DataFrame
            A row for each ordered pair: source, target, correctness and coverage.
        """
        matrix = self.columns.to_matrix(self._select_values(X))
        members = read_groups(align_rows(groups, X, "groups"), len(matrix), known=self.members)
        order = [self._get_group_index(name) for name in members]
        index = np.ix_(order, order)
        problem = TranslationProblem(matrix, self.projector, members, self.epsilon)
        problem.domain = self.domain
        if self.scaling is None:
            scores = problem.scores(self.deltas[index])
        else:
            factors, pivots = self.scaling
            scores = problem.score_stretched(self.deltas[index], factors[index], pivots[index])
        pairs = permutations(enumerate(members), 2)
        records = [(a, b, *scores[:, i, j]) for (i, a), (j, b) in pairs]
        return pd.DataFrame(records, columns=["source", "target", "correctness", "coverage"])

    def similarity(self, other: "Explanation") -> pd.DataFrame:
        """Return, by source and target, the fraction of weight on features that `other` uses."""
        if other.groups != self.groups or set(other.features) != set(self.features):
            raise InputError(f"other must have the groups and features of {self!r}; got {other!r}.")
        order = pd.Index(other.features).get_indexer(pd.Index(self.features))
        similarity = compute_similarity(self.deltas, other.deltas[..., order])
        return pd.DataFrame(similarity, self.correctness.index, self.correctness.columns)

    def get_changes(self, a: Hashable, b: Hashable) -> pd.DataFrame:
        """Return the rows of `changes` for one pair, by decreasing standardized amount."""
        return self._select_pair(self.changes, a, b)

    def sentence(self, a: Hashable, b: Hashable, caveat: bool = True) -> str:
        """Describe one translation in under 50 words, or why it fails and its best features.

        With `caveat`, the text ends by stating what an explanation does not show.
        """
        changes = self.get_changes(a, b)
        if a == b:
            return f"Group {a} needs no translation to match itself."
        pair = self._select_pair(self.pairs, a, b).iloc[0]
        prefix = f"From {a} to {b}:"
        suffix = f"Score {pair['score']:.2f} (no translation {pair['no translation']:.2f})."
        if self.fidelity is not None:
            suffix += f" On a surrogate (R² {self.fidelity:.2f})."
        if not pair["explained"]:
            text = f"{prefix} not explained, because {pair['reason']}"
            return f"{text}{_format_insufficient(changes, f'{text} {suffix}')}. {suffix}"
        if caveat:
            suffix += f" {CAVEAT}"
        return f"{prefix} {format_changes(changes, context=f'{prefix} {suffix}')}. {suffix}"

    def table(self) -> pd.DataFrame:
        """Return `pairs` with the text columns explanation and substitutes."""
        descriptions, substitutes = {}, {}
        for pair, changes in self.changes.groupby(["source", "target"], sort=False):
            is_explained = changes["explained"].all()
            descriptions[pair] = (format_changes if is_explained else _format_insufficient)(changes)
            rows = [row for row in changes.itertuples() if row.substitutes]
            substitutes[pair] = "; ".join(f"for {row.feature}: {row.substitutes}" for row in rows)
        table = self.pairs.copy()
        pairs = list(zip(table["source"], table["target"], strict=True))
        reasons = ("not explained: " + table.pop("reason")).mask(table["explained"], "")
        table.insert(2, "explanation", reasons + [descriptions.get(pair, "") for pair in pairs])
        return table.assign(substitutes=[substitutes.get(pair, "") for pair in pairs])

    def compare_to_rest(self, group: Hashable | None = None, n_features: int = 10) -> pd.DataFrame:
        """List the features that distinguish `group`, or each group, from all the others.

        No single translation can take several separate groups to one. So every other sample takes
        the translation from its own group, and the result is the mean over those samples.

        Each group has up to `n_features` rows, with columns as in `changes`. `selected` and
        `explained` are the fractions of the rest whose translation uses the feature, and explains.
        """
        n_features, tables = validate_integer("n_features", n_features), []
        sizes = np.array([len(rows) for rows in self.members.values()])
        for b in range(len(sizes)) if group is None else [self._get_group_index(group)]:
            weights = np.where(np.arange(len(sizes)) == b, 0, sizes) / (sizes.sum() - sizes[b])
            amounts, means = weights @ self.deltas[:, b], self.means.to_numpy()
            is_explained = self.pairs.loc[self.pairs["target"] == self.groups[b], "explained"]
            columns = {
                "group": [self.groups[b]] * len(amounts),
                "feature": self.features,
                "amount": amounts,
                "difference": means[b] - weights @ means,
                "standard deviations": amounts / self.spread.to_numpy(),
                "selected": weights @ (self.deltas[:, b] != 0),
                "explained": np.average(is_explained, weights=np.delete(sizes, b)),
            }
            # Pairwise amounts can cancel, and leave a mean that opposes the real difference.
            table = pd.DataFrame(columns).query("amount * difference > 0")
            tables.append(table.loc[table["standard deviations"].abs().nlargest(n_features).index])
        return pd.concat(tables, ignore_index=True)

    def plot_overview(self, n_features: int = 3, ax: "Axes | None" = None) -> "Figure | None":
        """Plot `compare_to_rest` as groups by features, with each group's `n_features` largest."""
        from planewise.plotting.explanations import plot_feature_overview

        features = self.compare_to_rest(n_features=n_features)["feature"].unique()
        table = self.compare_to_rest(n_features=len(self.features))
        return plot_feature_overview(table, self.groups, [*features], ax=ax).get_figure(root=True)

    def plot(self, a: Hashable, b: Hashable, ax: "Axes | None" = None) -> "Figure | None":
        """Plot one translation as bars, beside the mean differences. Insufficient ones are pale."""
        from planewise.plotting.explanations import plot_amounts

        changes = self.get_changes(a, b).set_index("feature")
        reason = "".join(self._select_pair(self.pairs, a, b)["reason"])
        return plot_amounts(changes, self.spread, a, b, reason, ax=ax).get_figure(root=True)

    def plot_curve(self, ax: "Axes | None" = None) -> "Figure | None":
        """Plot each pair's score against k. Requires `k="auto"`."""
        from planewise.plotting.explanations import plot_score_curves

        if self.k != "auto":
            raise InputError(f"plot_curve requires an explanation with k='auto'; got k={self.k}.")
        return plot_score_curves(self.curve, self.pairs, ax=ax).get_figure(root=True)

    def plot_groups(self, ax: "Axes | None" = None) -> "Figure | None":
        """Plot all groups on their shared features. Requires `solver="transitive"`."""
        from planewise.plotting.explanations import plot_group_profiles

        offsets = pd.DataFrame(self.deltas.mean(axis=0), self.means.index, self.means.columns)
        errors = np.abs(compute_pairwise_differences(offsets.to_numpy()) - self.deltas)
        if np.any(errors > 1e-6 * self.spread.to_numpy()):
            raise InputError("plot_groups requires an explanation with solver='transitive'.")
        centered_means = self.means - self.means.mean()
        ax = plot_group_profiles(offsets, centered_means, self.spread, self.pairs, ax=ax)
        return ax.get_figure(root=True)

    def _select_values(self, X: Any) -> Any:
        return self.source.select_values(X) if get_library(X) == "anndata" else X

    def _get_group_index(self, group: Hashable) -> int:
        return self.groups.index(validate_choice("group", group, self.groups))

    def _select_pair(self, table: pd.DataFrame, a: Any, b: Any) -> pd.DataFrame:
        a, b = validate_choice("group", a, self.groups), validate_choice("group", b, self.groups)
        return table[(table["source"] == a) & (table["target"] == b)]

    def __repr__(self) -> str:
        correctness, coverage = self.pairs[["correctness", "coverage"]].mean()
        text = f"{len(self.members)} groups, k={self.k}, epsilon={self.epsilon:.3g}: "
        text += f"{self.pairs['explained'].sum()} of {len(self.pairs)} translations explain, "
        text += f"correctness {correctness:.2f}, coverage {coverage:.2f}"
        if self.left_out:
            text += f", {self.left_out:,} samples in no group"
        if self.fidelity is not None:
            text += f", on a surrogate with held-out R² {self.fidelity:.2f}"
        return f"Explanation({text})"


def format_changes(changes: pd.DataFrame, *, context: str = "") -> str:
    """Describe as many of one pair's `changes` as fit in 49 words, with the text `context`."""
    phrases = []
    for row in changes.head(10).to_dict("records"):
        verb = "raise" if row["amount"] > 0 else "lower"
        detail = f"real {format_signed(row['difference'])}"
        if row.get("factor", 1) != 1:
            detail += f"; scale its spread by {row['factor']:.2g}"
        phrases.append(f"{verb} {row['feature']} by {format_signed(row['amount'])[1:]} ({detail})")
    for count in range(len(phrases), 0, -1):
        remainder = [f"change {len(changes) - count} more"] if count < len(changes) else []
        *first, last = phrases[:count] + remainder
        text = f"{', '.join(first)} and {last}" if first else last
        if len(f"{context} {text}".split()) <= MAX_SENTENCE_WORDS:
            return text
    return "see its changes"


def _format_insufficient(changes: pd.DataFrame, context: str = "") -> str:
    """Name the largest `changes` of a pair that is not explained, in 49 words with `context`."""
    rows = changes.head(N_INSUFFICIENT_FEATURES).itertuples()
    phrases = [f"{row.feature} {format_signed(row.amount)}" for row in rows]
    for count in range(len(phrases), 0, -1):
        text = f" (best features, insufficient: {', '.join(phrases[:count])})"
        if len(f"{context}{text}".split()) <= MAX_SENTENCE_WORDS:
            return text
    return ""
