from types import SimpleNamespace

import pandas as pd
import pytest

from definitions import load_definitions
from planewise.book.chapters import get_declared_parameters
from planewise.report.models import load_model
from planewise.report.sample import read_sample


@pytest.fixture(scope="session")
def chapter():
    """Return the chapter's functions, uncached as for a user's table."""
    return load_definitions("own-data", table="user.csv")


@pytest.fixture
def load_sample(tmp_path):
    """Return a function that reads a report's sample from a DataFrame or a path."""

    def load_table(table, model="logistic", **overrides):
        if isinstance(table, pd.DataFrame):
            table.to_csv(tmp_path / "t.csv", index=False)
            table = tmp_path / "t.csv"
        params = get_declared_parameters("own-data") | {"table": str(table), "label": "kind"}
        model = load_model(model) if isinstance(model, str) else model
        return read_sample(SimpleNamespace(**params | overrides), model)

    return load_table


@pytest.fixture
def run_evaluation(load_sample, chapter):
    """Return a function that runs the chapter's opening section on a table."""

    def evaluate_table(table, model="logistic", **overrides):
        sample = load_sample(table, model, **overrides)
        fitted, held_out, as_saved = chapter.evaluate_model(model, sample, 0)
        heading, markdown = chapter.report_text.describe_model(model, sample, held_out, as_saved)
        return SimpleNamespace(
            sample=sample,
            fitted=fitted,
            held_out=held_out,
            as_saved=as_saved,
            heading=heading,
            text=markdown.data,
        )

    return evaluate_table
