"""A small table for the report's tests."""

import numpy as np
import pandas as pd


def make_bird_table(n=240):
    """Return a table in which b is 0.06 longer than a, c has another island, and mass is noise."""
    rng = np.random.default_rng(0)
    kind = np.resize(["a", "b", "c"], n)
    length = rng.normal(0.4, 0.005, n) + 0.06 * (kind == "b")
    table = {
        "kind": kind,
        "length": length,
        "wing": length + rng.normal(0, 0.01, n),
        "mass": rng.normal(4000, 900, n),
        "island": np.where(kind == "c", "Dream", "Biscoe"),
        "planet": "Earth",
    }
    return pd.DataFrame(table)
