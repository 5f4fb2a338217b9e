"""A size-limited disk cache of function results, and grids of cached calls.

Entries are pickles, so the cache directory must be writable by its owner alone.
"""

import functools
import inspect
import itertools
import os
import pickle
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import pandas as pd
from filelock import FileLock, Timeout

from planewise.book.environment import CORE_COUNT_VARIABLE, describe_platform
from planewise.book.hashing import hash_bytes, hash_file, hash_groups
from planewise.book.parameters import load_function
from planewise.parallel import get_cpu_count, limit_to_one_thread, map_in_processes
from planewise.paths import PROJECT_ROOT, get_cache_directory, write_bytes
from planewise.validation import InputError

DEFAULT_LIMIT_GB = 20


class cached[**P, R]:
    """Cache a function's results on disk, for later calls, chapters and sweep runs.

    The key covers the arguments, the code and global values that the function can reach, files
    that those name, the bundled data, the versions of the packages that they use, the processor and
    the BLAS kernel. The function runs on one thread, since rounding depends on the thread count.

    Parameters
    ----------
    function : callable
        Its result must be picklable. It may be defined in a notebook.

    Examples
    --------
    >>> from planewise.book import cached
    >>> @cached
    ... def square(x):
    ...     return x * x
    >>> square(3)
    9
    """

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        call = inspect.signature(self.function, follow_wrapped=False).bind(*args, **kwargs)
        call.apply_defaults()
        [path] = get_entry_paths(self.function, [call.arguments])
        return load_or_compute(path, lambda: self.function(*args, **kwargs))


def get_entry_paths(function: Callable[..., Any], calls: Sequence[dict[str, Any]]) -> list[Path]:
    """Return the cache file of `function` for each dict of arguments in `calls`."""
    groups = [[function, *itertools.chain(*sorted(call.items()))] for call in calls]
    context = [describe_platform(), hash_bundled_data()]
    directory = get_cache_directory() / "results"
    return [directory / hash_bytes(repr([context, digest])) for digest in hash_groups(groups)]


def hash_bundled_data() -> str:
    """Return a digest of the bundled data sets, which code loads by name."""
    paths = sorted((PROJECT_ROOT / "data").glob("*.*"))
    return hash_bytes(repr([hash_file(path) for path in paths if path.suffix != ".md"]))


def load_or_compute[R](path: Path, compute: Callable[[], R], timeout: float = -1) -> R:
    """Return the result in `path`, computing it first if the entry is missing or unreadable.

    Wait at most `timeout` seconds for another process that computes it, then raise `Timeout`.
    """
    limit = _get_size_limit()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock"), timeout):  # Released if its holder is killed.
        # Unpickling fails if the result refers to a private function that has been renamed.
        with suppress(FileNotFoundError, AttributeError, ImportError):
            stored = memoryview(path.read_bytes())
            if len(stored) > 4 and stored[:4] == zlib.crc32(stored[4:]).to_bytes(4):
                os.utime(path)
                return pickle.loads(stored[4:])
        with limit_to_one_thread():
            content = cloudpickle.dumps(compute())
        write_bytes(path, zlib.crc32(content).to_bytes(4) + content)
    _evict_entries(path.parent, limit)
    return pickle.loads(content)  # A miss and a hit return identical objects.


def _get_size_limit() -> float:
    text = os.environ.get("PLANEWISE_CACHE_GB") or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"PLANEWISE_CACHE_GB must be a non-negative number; got {text!r}.")


def _evict_entries(directory: Path, limit: float) -> None:
    """Delete the least recently used entries until the total size is at most `limit` bytes."""
    entries = []
    for entry in os.scandir(directory):
        with suppress(FileNotFoundError):  # Another process evicted it.
            if "." not in entry.name:
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    total_size = 0
    for _, size, path in sorted(entries, reverse=True):
        total_size += size
        if total_size > limit:
            Path(path).unlink(missing_ok=True)
            Path(path).with_suffix(".lock").unlink(missing_ok=True)


def expand_grid(axes: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """Return every combination of the values of `axes`. The last axis varies fastest.

    >>> expand_grid({"k": [1, 2], "seed": [0]})
    [{'k': 1, 'seed': 0}, {'k': 2, 'seed': 0}]
    """
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def grid(experiment: Callable[..., Any], /, **axes: Iterable[Any]) -> pd.DataFrame:
    """Call `experiment` with every combination of `axes`, and collect the results in one table.

    Each call is cached, and uncached calls run in parallel.

    Parameters
    ----------
    experiment : callable
        Takes one keyword argument for each axis. Returns a dict for one row, a list of dicts or a
        DataFrame for several, or None for none. A value may be any picklable object.
    **axes : list or dict
        The values of each argument. The keys of a dict label its values in the table. In a list,
        the string ``module:function`` is replaced by that function.

    Returns
    -------
    DataFrame
        A column for each axis, then the experiment's columns.

    Examples
    --------
    >>> from planewise.book import grid
    >>> grid(lambda side: {"area": side**2}, side={"small": 2})
        side  area
    0  small     4
    """
    points = expand_grid({name: _label_values(values) for name, values in axes.items()})
    calls = [{name: value for name, (_, value) in point.items()} for point in points]
    jobs = list(zip(get_entry_paths(experiment, calls), calls, strict=True))
    # Results are loaded only after all are computed, which lowers the peak memory.
    missing = [job for job in jobs if not job[0].exists()]
    while missing and min(len(missing), _get_core_count()) == 1:
        path, call = missing.pop(0)
        with suppress(Timeout):  # Another process is computing it.
            load_or_compute(path, functools.partial(experiment, **call), timeout=0)
    if missing:
        label = getattr(experiment, "__name__", "Grid")
        compute = functools.partial(_compute_in_worker, experiment)
        map_in_processes(compute, missing, label, _get_core_count())

    rows = []
    for point, (path, call) in zip(points, jobs, strict=True):
        labels = {name: label for name, (label, _) in point.items()}
        result = load_or_compute(path, functools.partial(experiment, **call))
        if isinstance(result, pd.DataFrame):
            result = result.to_dict("records")
        rows += [labels | row for row in ([result] if isinstance(result, dict) else result or ())]
    return pd.DataFrame(rows, columns=None if rows else list(axes))


def _get_core_count() -> int:
    path = os.environ.get(CORE_COUNT_VARIABLE)
    return int(Path(path).read_text()) if path else get_cpu_count()


def _label_values(values: Iterable[Any]) -> list[tuple[Any, Any]]:
    if isinstance(values, Mapping):
        return list(values.items())
    return [(value, load_function(value)) for value in values]


def _compute_in_worker(experiment: Callable[..., Any], job: tuple[Path, dict[str, Any]]) -> None:
    path, call = job
    os.environ.pop(CORE_COUNT_VARIABLE, None)  # A nested grid must not start more workers.
    # A worker imports modules again. If its code differs from the caller's, the caller computes.
    if get_entry_paths(experiment, [call])[0].name == path.name:
        load_or_compute(path, functools.partial(experiment, **call))
