import json
import os
import sys
from pathlib import Path

import pandas as pd
import pytest

from planewise.book import record, scoreboard
from planewise.book.environment import get_hardware, get_versions
from planewise.paths import PROJECT_ROOT
from toybook import ToyBook


def make_measures(method, values, seed=0, metric="score"):
    rows = {"chapter": "c", "seed": seed, "paper_settings": True, "source": "s", "dataset": "d"}
    keys = {"method": method, "metric": metric, "value": values, "k": range(len(values))}
    return pd.DataFrame(rows | keys)


@pytest.mark.parametrize(
    ("is_same_platform", "method", "values", "count"),
    [
        (True, "dbm", [1, 2, 3 + 1e-9], 0),
        (True, "dbm", [1, 2, 3.001], 1),
        (True, "dbm", [1, 2, 3, 4], 1),
        (False, "pca", [1, 2.05, 3], 0),
        (False, "pca", [1, 2.2, 3], 1),
        (False, "dbm", [1, 2, 5], 0),
        (False, "dbm", [2, 3, 4], 3),
    ],
)
def test_tolerance_depends_on_platform_and_training(
    tmp_path, is_same_platform, method, values, count
):
    seeds = [make_measures(method, [1, 2, 3]), make_measures(method, [1.1, 2.1, 3.1], seed=1)]
    pd.concat(seeds).astype({"k": float}).to_csv(tmp_path / "measures.csv", index=False)
    hardware = get_hardware() | ({} if is_same_platform else {"blas": "another kernel"})
    entry = {"seconds": {0: 1, 1: 1}, "hardware": hardware, "versions": get_versions()}
    (tmp_path / "provenance.json").write_text(json.dumps({"chapters": {"c": entry}}))
    measures = make_measures(method, values)
    assert len(record.find_differences(measures, tmp_path)) == count
    for ignored in ({"paper_settings": False}, {"metric": "seconds"}, {"seed": 7}):
        assert record.find_differences(measures.assign(**ignored), tmp_path).empty


def test_shipped_recording_agrees_with_itself_but_not_with_shifted_values():
    recorded = scoreboard.load_recorded_measures().query("seed == 0")
    assert record.find_differences(recorded).empty
    assert record.get_recorded_label(recorded[:0]) == "recorded"
    shifted = record.find_differences(recorded.assign(value=3 * recorded["value"] + 5))
    assert set(shifted["chapter"]) == set(record.load_provenance())


@pytest.mark.slow
def test_rendered_values_that_need_no_training_match_the_recording():
    book = Path(os.environ.get("PLANEWISE_BOOK") or PROJECT_ROOT / "_book")
    measures = pd.concat(map(scoreboard.load_measures, book.glob("results/*/measures.csv")))
    differences = record.find_differences(measures).query("not is_trained")
    assert differences.empty, differences.dropna(axis=1, how="all").to_string()
    shifted = record.find_differences(measures.assign(value=3 * measures["value"] + 5))
    assert len(shifted.query("not is_trained")) > 100


@pytest.mark.slow
def test_recording_is_outdated_only_by_changed_values(tmp_path):
    toy = ToyBook(tmp_path)
    assert "planewise fetch har" in toy.run_planewise("record").stderr
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "UCI HAR Dataset.zip").touch()
    directory = toy.root / "data" / "recorded"

    def record_rows(options):
        result = toy.run_planewise(f"record {options}")
        assert result.returncode == 0, result.stderr
        return set((directory / "measures.csv").read_text().splitlines())

    def list_outdated():
        code = "from planewise.book.record import outdated; print(*outdated())"
        result = toy.run_command(sys.executable, "-c", code)
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    first = record_rows("--chapters twin --seeds 0")
    both = record_rows("--chapters toy --seeds 0 1")
    assert first < both == record_rows("--chapters toy --seeds 0 1")
    assert len(toy.read_events("run")) == 3, "Finished runs are reused."
    entry = record.load_provenance(directory)["toy"]
    assert list(entry["seconds"]) == ["0", "1"] and entry["hardware"]["blas"]

    toy.edit_file("toy.py", "GAIN = 1", "GAIN = len('a')")
    toy.edit_file("toy.py", "train_model", "fit_model")
    assert list_outdated() == []
    toy.edit_file("_bundle/chapters/toy.qmd", '(draws, "toy")', '(draws.assign(value=9), "toy")')
    assert list_outdated() == ["toy"]

    toy.edit_file("_bundle/chapters/toy.qmd", 'page.measure(draws, "toy-probe")', "1 / 0")
    updated = record_rows("--chapters toy --seeds 0 1 --keep-probes")
    assert {row for row in both if "probe" in row} < updated != both and len(updated) == len(both)
    assert record.load_provenance(directory)["toy"]["probes"]["code"] == entry["code"]
    assert list_outdated() == []


def test_recording_is_complete_without_a_download_but_not_without_a_bundled_data_set():
    directory = scoreboard.RECORDING_DIRECTORY
    rows = scoreboard.load_measures(directory / "measures.csv").query("chapter == 'hidden-layers'")
    assert set(rows["dataset"]) == {"fashion", "banking77"}
    assert not record._lacks_cells("hidden-layers", rows.query("dataset == 'fashion'"), directory)
    assert record._lacks_cells("hidden-layers", rows.query("dataset == 'banking77'"), directory)
