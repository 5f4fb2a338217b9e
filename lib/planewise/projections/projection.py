"""Projections by name, as a scikit-learn transformer."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from planewise.outliers import replace_outliers
from planewise.parallel import show_elapsed_time
from planewise.projections import classic
from planewise.projections.projector import EncoderProjector, Projector
from planewise.projections.umap import fit_umap
from planewise.tables import FeatureSchema, as_matrix
from planewise.units import compute_column_std, compute_inlier_moments, should_scale
from planewise.validation import (
    InputError,
    validate_choice,
    validate_device,
    validate_integer,
    validate_positive,
    validate_real,
)


def fit_vae(
    X: np.ndarray,
    random_state: int,
    *,
    steps: int = 3000,
    tail: float = 1.0,
    recipe: str = "replication",
    deviations: float = 0.0,
    scale: bool = True,
) -> Projector:
    """Fit the encoder of scvis. With `scale`, it trains on columns scaled to [0, 1]."""
    from planewise.networks.scvis import fit_scvis  # torch imports slowly.

    settings: dict[str, Any] = {"steps": steps, "tail": tail, "recipe": recipe}
    if not scale:
        return EncoderProjector(fit_scvis(X, random_state, **settings), deviations)
    X = replace_outliers(X)
    low, span = X.min(axis=0), np.ptp(X, axis=0)
    span = np.where(span > 0, span, np.inf)
    network = fit_scvis((X - low) / span, random_state, **settings)
    return EncoderProjector(network.fold_input_scaling(low, span), deviations)


PROJECTION_NAMES: dict[str, Callable[..., Projector]] = {
    "pca": classic.fit_pca,
    "tsvd": classic.fit_tsvd,
    "kpca": classic.fit_kpca,
    "spca": classic.fit_spca,
    "isomap": classic.fit_isomap,
    "lle": classic.fit_lle,
    "vae": fit_vae,
    "umap": fit_umap,
}
_VALIDATORS: dict[str, Callable[[str, Any], Any]] = {
    "n_neighbors": lambda name, value: validate_integer(name, value, 2, 500),
    "min_dist": lambda name, value: validate_real(name, value, 0, 1),
    "alpha": lambda name, value: validate_real(name, value, 0),
    "gamma": validate_positive,
    "steps": validate_integer,
    "tail": validate_positive,
    "recipe": lambda name, value: validate_choice(name, value, ("replication", "original")),
    "deviations": validate_real,
}


class Projection(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A projection to the plane, as a scikit-learn transformer.

    A sample's point is deterministic, and independent of the other samples passed. A setting left
    at None takes the value in parentheses, and a setting of another projection is refused.

    Parameters
    ----------
    name : {"pca", "tsvd", "kpca", "spca", "isomap", "lle", "vae", "umap"}, default="pca"
        PCA, truncated SVD, sigmoid kernel PCA, sparse PCA, Isomap, LLE, scvis or UMAP. kpca,
        isomap and lle take up to 10,000 samples.
    n_neighbors : int, default=None
        For isomap and lle (8), and umap (15). At most 500.
    min_dist : float, default=None
        For umap (0.1): the minimum distance between points.
    alpha : float, default=None
        For spca (1e-4): the weight of the L1 penalty.
    gamma : float, default=None
        For kpca (1 / n_features): the kernel is tanh(gamma x·y + 1).
    steps : int, default=None
        For vae (3,000): the number of training steps.
    tail : float, default=None
        For vae (1): the t-SNE kernel's degrees of freedom.
    recipe : {"replication", "original"}, default=None
        For vae ("replication"): the batches, initialization and optimizer of Reijnaers et al.
        (2021), or those of scvis itself, which are slower.
    deviations : float, default=None
        For vae (0): a sample's point is its mean plus this many standard deviations.
    scale : bool or "auto", default="auto"
        Whether to fit on standardized columns, with outliers replaced by the median. "auto" scales
        a data frame, and not an array or an AnnData. The VAE scales to [0, 1] instead, and under
        "auto" any input. `transform` and `jacobian` always use the units of the data.
    random_state : int, default=0
    device : str, default="cpu"
        Validated for the VAE, which trains on the CPU like the other projections.

    Attributes
    ----------
    embedding_ : ndarray of shape (n_samples, 2)
        The points of the fitted samples. `embedding` is the same.
    projector_ : Projector
        The fitted projection on plain arrays.
    scaled_ : bool
        Whether the columns were scaled.
    columns_ : FeatureSchema
        The fitted columns, against which later tables are matched.
    n_features_in_ : int

    Examples
    --------
    >>> import planewise as pw
    >>> pw.Projection("isomap", n_neighbors=12).fit(pw.load_dataset("wine").X)
    Projection(n_neighbors=12, name='isomap') on scaled columns
    """

    _n_features_out = 2

    def __init__(
        self,
        name: str = "pca",
        *,
        n_neighbors: int | None = None,
        min_dist: float | None = None,
        alpha: float | None = None,
        gamma: float | None = None,
        steps: int | None = None,
        tail: float | None = None,
        recipe: str | None = None,
        deviations: float | None = None,
        scale: bool | str | None = "auto",
        random_state: int = 0,
        device: str = "cpu",
    ) -> None:
        self.name = name
        self.n_neighbors = n_neighbors
        self.min_dist = min_dist
        self.alpha = alpha
        self.gamma = gamma
        self.steps = steps
        self.tail = tail
        self.recipe = recipe
        self.deviations = deviations
        self.scale = scale
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the projection.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
        y : ignored

        Returns
        -------
        self
        """
        fit = PROJECTION_NAMES[validate_choice("projection", self.name, PROJECTION_NAMES)]
        random_state = validate_integer("random_state", self.random_state, 0, 2**32 - 1)
        settings = self._validate_settings(fit)
        matrix = as_matrix(X)
        if len(matrix) < 3 or matrix.shape[1] < 2:
            raise InputError(
                f"A projection needs at least 3 samples and 2 features, not shape {matrix.shape}."
            )
        if not np.ptp(matrix, axis=0).any():
            raise InputError(f"All {len(matrix):,} samples of X are the same.")
        scale = "auto" if self.scale is None else self.scale
        self.scaled_ = should_scale(X, scale) or (self.name == "vae" and scale == "auto")
        with show_elapsed_time(f"Fitting {self.name}"):
            if self.name == "vae":
                validate_device(self.device)
                self.projector_ = fit(matrix, random_state, scale=self.scaled_, **settings)
            elif self.scaled_:
                mean, std = compute_inlier_moments(matrix)
                projector = fit((replace_outliers(matrix) - mean) / std, random_state, **settings)
                self.projector_ = projector.rescaled(units=1 / std, origin=mean)
            else:
                self.projector_ = fit(matrix, random_state, **settings)
            self.embedding_ = self.projector_.transform(matrix)
        self.columns_ = FeatureSchema.from_table(X)
        self.n_features_in_ = matrix.shape[1]
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Project samples to the plane.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            Its columns are matched by name, if it and the fitted table have names.

        Returns
        -------
        ndarray of shape (n_samples, 2)
        """
        check_is_fitted(self)
        return self.projector_.transform(self.columns_.to_matrix(X))

    def jacobian(self, X: Any) -> np.ndarray:
        """Compute each coordinate's derivative in each feature. Only UMAP's is approximate.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, 2, n_features)
        """
        check_is_fitted(self)
        matrix = self.columns_.to_matrix(X).astype(float)
        step = 1e-6 * np.nan_to_num(compute_column_std(matrix), posinf=1)
        return self.projector_.linearize(matrix, step)[1]

    @property
    def embedding(self) -> np.ndarray:
        """The points of the fitted samples, of shape (n_samples, 2)."""
        return self.embedding_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the fitted columns, if they had any."""
        if self.columns_.names is None:
            raise AttributeError("The fitted columns had no names.")
        return np.array(self.columns_.names, dtype=object)

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        suffix = " on scaled columns" if getattr(self, "scaled_", False) else ""
        return super().__repr__(N_CHAR_MAX) + suffix

    def _validate_settings(self, fit: Callable[..., Projector]) -> dict[str, Any]:
        """Return the settings that are not None, as arguments of `fit`."""
        accepted = inspect.signature(fit).parameters
        settings = {}
        for name, validate in _VALIDATORS.items():
            value = getattr(self, name)
            if value is None:
                continue
            if name not in accepted:
                raise InputError(f"{self.name} has no setting {name}. Leave it out.")
            settings[name] = validate(name, value)
        return settings


def fit_projection(
    name: str, X: Any, random_state: int = 0, *, device: str = "cpu", **settings: Any
) -> Projection:
    """Fit a projection of `X` to the plane.

    Parameters
    ----------
    name : {"pca", "tsvd", "kpca", "spca", "isomap", "lle", "vae", "umap"}
    X : table of shape (n_samples, n_features)
    random_state : int, default=0
    device : str, default="cpu"
        Validated for the VAE, which trains on the CPU like the other projections.
    **settings
        Those of `Projection`, such as `n_neighbors`, and `scale`: by default, the columns of a
        data frame are standardized.

    Returns
    -------
    Projection

    Examples
    --------
    >>> import planewise as pw
    >>> pw.fit_projection("lle", pw.load_dataset("iris").X, n_neighbors=20).embedding.shape
    (150, 2)
    """
    for setting in settings:
        validate_choice("setting", setting, [*_VALIDATORS, "scale"])
    return Projection(name, random_state=random_state, device=device, **settings).fit(X)
