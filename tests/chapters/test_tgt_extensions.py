import numpy as np
import pandas as pd
import pytest

from definitions import load_definitions
from planewise.book.sweeps import read_sweep, run_sweep

SOLVER = """
def halfway(problem, k):
    return problem.mean_difference(k) / 2
"""


def write_table(directory, n_rows=90):
    """Write three Gaussian clusters in mixed units, with a constant column."""
    rng = np.random.default_rng(0)
    labels = np.arange(n_rows) % 3
    X = (8 * np.eye(3, 6)[labels] + rng.normal(size=(n_rows, 6))) * [1, 1000, 1, 1, 1, 1]
    table = pd.DataFrame(X).add_prefix("x").assign(same=1.5, kind=np.array([*"abc"])[labels])
    table.to_csv(directory / "clusters.csv", index=False)
    return str(directory / "clusters.csv")


def test_user_dataset_is_scaled_subsampled_and_clustered_by_silhouette(tmp_path):
    name = write_table(tmp_path, 1200)
    problems = load_definitions("replication").make_problems([name], ["pca"], seed=0, vae_steps=0)
    problem = problems[name, "pca"]
    assert problem.X.shape == (1000, 6)
    np.testing.assert_allclose(np.ptp(problem.X, axis=0), 1)
    assert (len(problem.groups), problem.epsilon) == (3, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chapter", "extra_parameters", "default_metric", "custom_metric"),
    [
        ("replication", "", "correctness", None),
        ("audit", ", solvers: ['halves:halfway']", "default solver", "halves:halfway"),
        ("solver", ", solvers: ['halves:halfway']", "default solver", "halves:halfway"),
    ],
)
def test_chapter_runs_on_user_dataset_and_solver(
    tmp_path, chapter, extra_parameters, default_metric, custom_metric
):
    write_table(tmp_path)
    (tmp_path / "halves.py").write_text(SOLVER)
    fixed = f"{{datasets: [clusters.csv], methods: [pca], vae_steps: 20{extra_parameters}}}"
    file = tmp_path / "sweep.yml"
    file.write_text(f"chapter: {chapter}\nfixed: {fixed}\ngrid: {{seed: [0]}}")
    run_sweep(read_sweep(file), tmp_path / "out")

    results = pd.read_csv(tmp_path / "out" / "results.csv")
    assert results["error"].isna().all(), results["error"].iloc[0]
    key = "solver" if chapter == "solver" else "metric"
    scores = results[results["dataset"] == "clusters.csv"].groupby(key)["value"].max()
    assert scores[default_metric] > 0.7
    if custom_metric:
        assert scores[custom_metric] < scores[default_metric] - 0.3
