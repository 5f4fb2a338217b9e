"""Recording of what a render does not compute (more seeds, HAR, probes), and its validation."""

import json
import shutil
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from filelock import FileLock

from planewise.book.chapters import get_chapter_paths, get_declared_parameters, read_chapter_source
from planewise.book.environment import describe_platform, get_hardware, get_versions
from planewise.book.hashing import hash_bytes
from planewise.book.markup import span
from planewise.book.parameters import resolve_parameters
from planewise.book.scoreboard import (
    KEY_COLUMNS,
    MEASURE_COLUMNS,
    RECORDING_DIRECTORY,
    load_measures,
    load_recorded_measures,
)
from planewise.datasets import DOWNLOADS, is_available
from planewise.paths import PROJECT_ROOT, get_cache_directory, write_atomically, write_json
from planewise.validation import InputError, validate_choice

if TYPE_CHECKING:
    from planewise.book.sweeps import Run

FORMAT_VERSION = 1
#: Relative tolerances of a value: on the recorded platform, and on top of its range elsewhere.
SAME_PLATFORM_TOLERANCE, OTHER_PLATFORM_TOLERANCE = 1e-6, 1e-3
#: Methods without a network, layout or ill-conditioned eigenproblem, which amplify rounding.
UNTRAINED_METHODS = ("data", "pca", "tsvd", "kpca")
TIMING_METRIC = r"seconds|\btime\b"


def load_provenance(directory: Path = RECORDING_DIRECTORY) -> dict[str, dict[str, Any]]:
    """Return each recorded chapter's date, code hash, seconds by seed, versions and hardware."""
    path = directory / "provenance.json"
    return json.loads(path.read_bytes())["chapters"] if path.exists() else {}


def select_values(measures: pd.DataFrame, source: str, metric: str, **keys: Any) -> pd.Series:
    """Return the values of `metric` in `source` whose `keys` match a value or a list of values.

    The index has `seed`, `dataset`, `method`, and each further key of those rows.
    """
    rows = measures[(measures["source"] == source) & (measures["metric"] == metric)]
    for key, values in keys.items():
        rows = rows[rows.reindex(columns=[key])[key].isin(np.atleast_1d(values))]
    further_keys = rows.drop(columns=MEASURE_COLUMNS).dropna(axis=1, how="all").columns
    return rows.set_index(["seed", "dataset", "method", *further_keys])["value"].astype(float)


def select_recorded(source: str, metric: str, **keys: Any) -> pd.Series:
    """Apply `select_values` to all recorded seeds. The book's text takes its numbers from here."""
    return select_values(load_recorded_measures(), source, metric, **keys)


def format_recorded(source: str, metric: str, form: str = ".2f", **keys: Any) -> str:
    """Format the range of `select_recorded`'s values with the format specifier `form`."""
    return span(select_recorded(source, metric, **keys), form)


def outdated(directory: Path = RECORDING_DIRECTORY) -> list[str]:
    """List the chapters whose recorded values differ from what the code now computes.

    Each is executed with its first recorded seed, its further studies and no probes. The results
    are reused while its code is unchanged.
    """
    from planewise.book.build import PageJob, update_pages

    jobs, provenance = [], load_provenance(directory)
    own = get_cache_directory() / "validation" / hash_bytes(str(PROJECT_ROOT))
    for chapter in filter(provenance.__contains__, get_chapter_paths()):
        given = {"seed": int(next(iter(provenance[chapter]["seconds"])))}
        jobs.append(PageJob(chapter, read_chapter_source(chapter), given, directory=own))
    update_pages(jobs)
    tables = {job.name: load_measures(job.directory / job.name / "measures.csv") for job in jobs}
    return [
        chapter
        for chapter, measures in tables.items()
        if len(find_differences(measures, directory)) or _lacks_cells(chapter, measures, directory)
    ]


def find_differences(measures: pd.DataFrame, directory: Path = RECORDING_DIRECTORY) -> pd.DataFrame:
    """Return the `measures` that contradict the recording, with `recorded` and `is_trained`.

    On the recorded processor, BLAS kernel and library versions, values must match. Elsewhere a
    value that needs no training must be within its range over seeds. Trained values vary as between
    seeds, so they differ only if most of a chapter's exceed the largest range of their metric.
    """
    recorded, provenance = load_measures(directory / "measures.csv"), load_provenance(directory)
    runs = {(name, int(seed)) for name in provenance for seed in provenance[name]["seconds"]}
    is_timing = measures["metric"].astype(str).str.contains(TIMING_METRIC)
    is_recorded = pd.MultiIndex.from_frame(measures[["chapter", "seed"]]).isin(runs)
    rows = measures[measures["paper_settings"].astype(bool) & is_recorded & ~is_timing]
    rows = rows.dropna(subset="value").reset_index(drop=True)
    recorded = recorded[recorded["source"].isin(rows["source"])].astype({"value": float})
    columns = rows.columns.union(recorded.columns).drop(["seed", "paper_settings", "value"])
    rows["key"], recorded["key"] = (_join_keys(each, columns) for each in (rows, recorded))
    by_seed = recorded.groupby(["key", "seed"])["value"].mean().rename("recorded")
    rows["value"] = rows.groupby(["key", "seed"])["value"].transform("mean")
    rows = rows.join(by_seed, on=["key", "seed"]).astype({"value": float})
    rows["is_trained"] = ~rows["method"].isin(UNTRAINED_METHODS) | rows["key"].str.contains("mlp")

    ranges = rows["key"].map(by_seed.groupby("key").agg(np.ptp)).astype(float)
    largest_ranges = ranges.groupby([rows["source"], rows["metric"]]).transform("max")
    is_same = rows["chapter"].map(lambda name: _is_recorded_platform(provenance[name])).astype(bool)
    scale = np.maximum(rows["recorded"].abs(), 1)
    tolerance = ranges.mask(rows["is_trained"], largest_ranges) + OTHER_PLATFORM_TOLERANCE * scale
    tolerance = tolerance.mask(is_same, SAME_PLATFORM_TOLERANCE * scale)
    is_equal = (rows["value"] == rows["recorded"]) | (
        (rows["value"] - rows["recorded"]).abs() <= tolerance
    )
    is_minority = is_equal.groupby([rows["chapter"], rows["is_trained"]]).transform("mean") >= 0.5
    is_noise = rows["is_trained"] & ~is_same & is_minority
    return rows[~is_equal & ~is_noise].drop(columns="key")


def _join_keys(rows: pd.DataFrame, columns: pd.Index) -> pd.Series:
    """Return one string for each row. A key such as 3 may have been written as 3.0."""
    cells = rows.reindex(columns=columns).to_numpy(object, na_value="")
    keys = ["\t".join(str(cell).removesuffix(".0") for cell in row) for row in cells]
    return pd.Series(keys, rows.index, dtype=str)


def _is_recorded_platform(entry: dict[str, Any]) -> bool:
    is_same_hardware = all(
        entry["hardware"].get(name) == get_hardware()[name] for name in ("processor", "blas")
    )
    ignored = {"planewise": ""}
    return is_same_hardware and entry["versions"] | ignored == get_versions() | ignored


def _lacks_cells(chapter: str, measures: pd.DataFrame, directory: Path) -> bool:
    """Return whether `measures` lack a cell that is recorded for several seeds, so is no probe."""
    recorded = load_measures(directory / "measures.csv").query("chapter == @chapter")
    is_absent = _is_absent_download(recorded, measures)
    recorded = recorded[~is_absent & ~(is_absent.any() & (recorded["dataset"] == "all"))]
    seed_counts = recorded.groupby(KEY_COLUMNS)["seed"].nunique()
    cells = seed_counts.index[seed_counts == max(2, recorded["seed"].nunique())]
    return not cells.isin(pd.MultiIndex.from_frame(measures[KEY_COLUMNS])).all()


def _is_absent_download(recorded: pd.DataFrame, measures: pd.DataFrame) -> pd.Series:
    """Mark the `recorded` rows of downloadable data sets that `measures` do not include."""
    return recorded["dataset"].isin(DOWNLOADS.keys() - set(measures["dataset"]))


def get_recorded_label(measures: pd.DataFrame) -> str:
    """Return the label of recorded values, which notes if `measures` contradict them."""
    return "recorded, by older code" if len(find_differences(measures)) else "recorded"


def record_chapters(
    chapters: Sequence[str] = (),
    seeds: Sequence[int] = (0, 1, 2),
    directory: Path = RECORDING_DIRECTORY,
    keep_probes: bool = False,
    log: Callable[[str], None] = print,
    **run_options: Any,
) -> list["Run"]:
    """Run `chapters`, by default all, at the papers' sizes, and store each when its seeds finish.

    The first seed also runs the probes, unless `keep_probes` retains their recorded rows. Other
    chapters' rows in `directory` are kept. Runs are cached, so a repeated call resumes.
    """
    from planewise.book.sweeps import Sweep, execute_runs

    declared = {chapter: get_declared_parameters(chapter) for chapter in get_chapter_paths()}
    recordable = [name for name, own in declared.items() if "seed" in own and "table" not in own]
    chapters = [validate_choice("chapter", name, recordable) for name in chapters or recordable]
    seeds = sorted({resolve_parameters({"seed": seed}, {"seed": 0})["seed"] for seed in seeds})
    if not is_available("har"):
        raise InputError("A recording includes HAR, which is missing. Run `planewise fetch har`.")
    pending, provenance = {}, load_provenance(directory)
    for chapter in chapters:
        recorded_seeds = [*map(int, provenance.get(chapter, {}).get("seconds", ()))]
        has_probe = "probe" in declared[chapter]
        if keep_probes and has_probe and (len(seeds) < 2 or recorded_seeds != seeds):
            raise InputError(
                f"--keep-probes requires two or more seeds, the same as {chapter} was recorded "
                f"with; got {seeds} and {recorded_seeds}."
            )
        probe = {"probe": True} if has_probe and not keep_probes else {}
        settings = [(probe if seed == seeds[0] else {}, {"seed": [seed]}) for seed in seeds]
        sweeps = [Sweep(chapter, fixed, grid, "paper", PROJECT_ROOT) for fixed, grid in settings]
        version = hash_bytes(repr([sweeps[0].code_digest, describe_platform()]))
        cache = get_cache_directory() / "record" / chapter
        for old in set(cache.glob("*")) - {cache / version}:
            shutil.rmtree(old, ignore_errors=True)
        pending[chapter] = [run for sweep in sweeps for run in sweep.list_runs(cache / version)]
    runs = [run for chapter_runs in pending.values() for run in chapter_runs]

    def store_finished_chapters() -> None:
        for chapter in [name for name in pending if all(run.finished for run in pending[name])]:
            is_remote = bool(run_options.get("scheduler"))
            _store_chapter(pending.pop(chapter), directory, keep_probes, is_remote)
            log(f"Recorded {chapter} in {directory}.")

    store_finished_chapters()
    for _ in execute_runs(runs, log=log, **run_options):
        store_finished_chapters()
    return runs


def _store_chapter(runs: list["Run"], directory: Path, keep_probes: bool, is_remote: bool) -> None:
    chapter, path = runs[0].chapter, directory / "measures.csv"
    end_time = max((run.directory / "outcome.json").stat().st_mtime for run in runs)
    entry = {
        "date": datetime.fromtimestamp(end_time, UTC).date().isoformat(),
        "code": runs[0].code_digest,
        "seconds": {run.parameters["seed"]: run.outcome["seconds"] for run in runs},
        "threads": 1,
        "versions": get_versions(),
        "hardware": {"processor": "a Dask cluster"} if is_remote else get_hardware(),
    }
    with FileLock(get_cache_directory() / "record" / ".lock"):  # Two recordings may end together.
        provenance = load_provenance(directory)
        # Rows are copied as text, so that recording one chapter changes no digit of another.
        paths = filter(Path.exists, [path, *(run.directory / "measures.csv" for run in runs)])
        tables = [pd.read_csv(each, dtype=str, keep_default_na=False) for each in paths]
        if path.exists():
            old = tables.pop(0)
            is_absent = _is_absent_download(old, pd.concat([old[:0], *tables]))
            is_missing = is_absent & ~old["dataset"].map(is_available)
            tables.insert(0, old[(old["chapter"] != chapter) | is_missing])
            if keep_probes and "probe" in get_declared_parameters(chapter):
                # A probe's cells occur under one seed only, in the old rows and in no new row.
                own = old[old["chapter"] == chapter]
                cells = pd.concat([own, *(table.assign(seed="new") for table in tables[1:])])
                seed_counts = cells.groupby(KEY_COLUMNS)["seed"].transform("nunique").to_numpy()
                tables.append(
                    own[(seed_counts[: len(own)] == 1) & (own["seed"] == own["seed"].iloc[0])]
                )
                previous = provenance[chapter]
                entry["probes"] = previous.get("probes", {k: previous[k] for k in ("date", "code")})
        if tables:
            with write_atomically(path) as temporary_path:
                rows = pd.concat(tables).sort_values("chapter", kind="stable")
                rows.to_csv(temporary_path, index=False)
        provenance = dict(sorted((provenance | {chapter: entry}).items()))
        write_json(
            directory / "provenance.json", {"format": FORMAT_VERSION, "chapters": provenance}
        )
