"""The samples of the decision-map paper: scaled to [0, 1], then stratified."""

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

import planewise as pw
from planewise.features import scale_min_max


def sample(name, n_samples):
    data = pw.load_dataset(name)
    X = pd.DataFrame(scale_min_max(data.X.to_numpy()), columns=data.X.columns)
    rows = np.arange(len(X))
    if n_samples <= len(X) - data.y.nunique():
        rows = train_test_split(rows, train_size=n_samples, random_state=420, stratify=data.y)[0]
    return pw.Dataset(name, X, data.y).select_rows(rows)


def split(data):
    """Four fifths of the rows to fit on, and one fifth held out."""
    order = np.random.default_rng(0).permutation(len(data.X))
    return data.select_rows(order[len(order) // 5 :]), data.select_rows(order[: len(order) // 5])
