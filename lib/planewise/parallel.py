"""Batching, thread and process pools, and progress bars."""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import lru_cache
from operator import length_hint
from typing import Any, TextIO

import joblib
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

#: Environment variables that make a process's results independent of the CPU count.
SINGLE_THREAD_ENVIRONMENT = {
    f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")
}
#: Set in the environment of a process that runs only planewise's tasks.
WORKER_PROCESS_VARIABLE = "PLANEWISE_OWN_PROCESS"
PROGRESS_DELAY = 2.0  # Seconds before a progress bar appears.


def get_cpu_count() -> int:
    """Return the number of usable cores, limited by `OMP_NUM_THREADS`."""
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0]
    return min(joblib.cpu_count(), int(limit)) if limit else joblib.cpu_count()


def limit_to_one_thread() -> AbstractContextManager[Any]:
    """Limit BLAS and OpenMP to one thread, so that rounding is independent of the CPU count."""
    return _find_thread_pools(len(sys.modules)).limit(limits=1)


@lru_cache(maxsize=1)
def _find_thread_pools(module_count: int) -> ThreadpoolController:
    """Find the native thread pools. That takes 10 ms, and only an import can add one."""
    return ThreadpoolController()


def make_batch_slices(row_count: int, width: int, max_values: int = 1 << 22) -> list[slice]:
    """Split `row_count` rows of `width` values into slices of about `max_values` values."""
    step = max(1, max_values // max(1, width))
    return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]


def show_progress[T](items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Iterate over `items`, with a progress bar after `PROGRESS_DELAY` seconds."""
    with _open_progress_bar(label, total=total or length_hint(items) or None) as update:
        for item in items:
            yield item
            update()


def show_elapsed_time(label: str) -> AbstractContextManager[Any]:
    """Show `label` and the elapsed time during a long call that has no steps to count."""
    return _open_progress_bar(label, bar_format="{desc}: {elapsed}")


@contextmanager
def _open_progress_bar(label: str, **options: Any) -> Iterator[Callable[[], Any]]:
    """Yield a function that counts one step. A thread redraws the bar during long steps."""
    with _open_progress_stream() as stream, ExitStack() as stack:
        if stream is None:
            yield lambda: None
            return
        bar = tqdm(
            desc=label, file=stream, delay=PROGRESS_DELAY, leave=False, miniters=0, **options
        )
        stack.enter_context(bar)
        finished = threading.Event()

        def refresh_bar() -> None:
            while not finished.wait(PROGRESS_DELAY / 4):
                bar.update(0)

        thread = threading.Thread(target=refresh_bar, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(finished.set)
        yield bar.update


def _open_progress_stream() -> AbstractContextManager[TextIO | None]:
    """Open stderr if it is interactive, and otherwise the controlling terminal, if any.

    A kernel's stderr is stored in the page. Jupyter's front ends allow input in their requests;
    Quarto, papermill and nbconvert do not.
    """
    shell = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None
    request = getattr(shell, "parent_header", None)
    if request["content"].get("allow_stdin") if request else sys.stderr and sys.stderr.isatty():
        return nullcontext(sys.stderr)
    try:
        return open("CON" if os.name == "nt" else "/dev/tty", "w")
    except OSError:
        return nullcontext()


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T], label: str) -> list[R]:
    """Map `function`, which should release the GIL, over `items`, with one thread per core."""
    if len(items) <= 1:
        return [function(item) for item in items]
    sklearn = sys.modules.get("sklearn")
    sklearn_config = sklearn.get_config() if sklearn else {}

    def initialize_thread() -> None:
        # OpenMP's limits and scikit-learn's configuration are thread-local.
        limit_to_one_thread()
        if sklearn:
            sklearn.set_config(**sklearn_config)

    with (
        limit_to_one_thread(),
        ThreadPoolExecutor(get_cpu_count(), initializer=initialize_thread) as pool,
    ):
        return list(show_progress(pool.map(function, items), label, len(items)))


def map_in_processes[T, R](
    function: Callable[[T], R], items: Sequence[T], label: str, jobs: int | None = None
) -> list[R]:
    """Map `function` over `items` in `jobs` single-threaded processes, by default one per core."""
    jobs = min(jobs or get_cpu_count(), len(items))
    if jobs <= 1:
        return [function(item) for item in show_progress(items, label)]
    with joblib.parallel_config("loky", inner_max_num_threads=1), warnings.catch_warnings():
        # joblib restarts a worker whose memory has grown, and loses no task.
        warnings.filterwarnings("ignore", "A worker stopped while")
        run = joblib.Parallel(jobs, return_as="generator", max_nbytes=None, batch_size=1)
        results = run(joblib.delayed(_run_as_worker)(function, item) for item in items)
        return list(show_progress(results, label, len(items)))


def run_in_worker_process[R](function: Callable[..., R], *arguments: Any) -> R:
    """Call `function` in a worker process, so that it cannot change the caller's global state."""
    if WORKER_PROCESS_VARIABLE in os.environ:
        return function(*arguments)
    run = joblib.Parallel(2, "loky", max_nbytes=None)  # With one job, joblib starts no process.
    return run([joblib.delayed(_run_as_worker)(function, *arguments)])[0]


def _run_as_worker[R](function: Callable[..., R], *arguments: Any) -> R:
    os.environ[WORKER_PROCESS_VARIABLE] = "1"
    return function(*arguments)
