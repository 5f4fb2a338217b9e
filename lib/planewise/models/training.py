"""The six classifiers of Wang and Telea, by name."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from planewise.outliers import compute_outlier_bounds
from planewise.parallel import show_elapsed_time
from planewise.tables import as_table
from planewise.units import AffineMap, should_scale
from planewise.validation import validate_choice


class ColumnScaler(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Clip columns to their outlier bounds, and standardize them. NaN passes through."""

    def fit(self, X: Any, y: Any = None) -> Self:
        """Estimate each column's outlier bounds, mean and standard deviation."""
        matrix = self._validate_input(X, reset=True)
        self.bounds_ = compute_outlier_bounds(matrix)
        self.scaling_ = AffineMap.from_inlier_moments(matrix)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Scale `X`, which must have the fitted columns."""
        check_is_fitted(self)
        return self.scaling_(np.clip(self._validate_input(X, reset=False), *self.bounds_))

    def _validate_input(self, X: Any, reset: bool) -> np.ndarray:
        return validate_data(
            self, as_table(X), reset=reset, dtype=float, ensure_all_finite="allow-nan"
        )


CLASSIFIER_NAMES = ("logistic", "svm", "forest", "mlp", "tree", "knn")


def fit_classifier(name: str, X: Any, y: Any, seed: int = 0, *, scale: bool | str = "auto") -> Any:
    """Fit one of the six classifiers of Wang and Telea's paper.

    Parameters
    ----------
    name : {"logistic", "svm", "forest", "mlp", "tree", "knn"}
        Each has scikit-learn's defaults, except that the network has three layers of 256 units,
        and logistic regression takes up to 1,000 iterations.
    X : table or array of shape (n_samples, n_features)
    y : array-like of shape (n_samples,)
    seed : int, default=0
    scale : bool or "auto", default="auto"
        Whether to standardize the columns. "auto" scales a data frame, and not an array.

    Returns
    -------
    scikit-learn classifier
        It takes samples in the units of `X`. If the columns were scaled, it is a `Pipeline` of
        the steps "scale" and "classifier".

    Examples
    --------
    >>> import planewise as pw
    >>> iris = pw.load_dataset("iris")
    >>> pw.fit_classifier("svm", iris.X, iris.y)
    Pipeline(steps=[('scale', ColumnScaler()), ('classifier', SVC())])
    >>> pw.fit_classifier("svm", iris.X, iris.y, scale=False)
    SVC()
    """
    from sklearn import ensemble, exceptions, linear_model, neighbors, neural_network, svm, tree
    from sklearn.pipeline import Pipeline

    model = {
        "logistic": linear_model.LogisticRegression(max_iter=1000),
        "svm": svm.SVC(),
        "forest": ensemble.RandomForestClassifier(random_state=seed),
        "mlp": neural_network.MLPClassifier((256, 256, 256), random_state=seed),
        "tree": tree.DecisionTreeClassifier(random_state=seed),
        "knn": neighbors.KNeighborsClassifier(),
    }[validate_choice("classifier", name, CLASSIFIER_NAMES)]
    if should_scale(X, scale):
        # The classifier gets arrays under any `transform_output`, in `fit` as in `predict`.
        scaler = ColumnScaler().set_output(transform="default")
        model = Pipeline([("scale", scaler), ("classifier", model)])
    with warnings.catch_warnings(), show_elapsed_time(f"Fitting {name}"):
        # A map shows the model as fitted, whether or not it converged.
        warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
        return model.fit(X, y)
