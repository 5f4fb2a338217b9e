"""Timing of calls and commands."""

import subprocess
import sys
import time
from pathlib import Path


def run_timed(work, *args, **kwargs):
    """Return the result of one call, and its duration in seconds."""
    start = time.perf_counter()
    result = work(*args, **kwargs)
    return result, time.perf_counter() - start


def time_call(work, *args, **kwargs):
    """Return the duration of one call in seconds."""
    return run_timed(work, *args, **kwargs)[1]


def time_command(work, size, directory, program, *arguments):
    """Run a program of this environment, and return its table row."""
    line = [Path(sys.executable).with_name(program), *arguments]
    duration = time_call(subprocess.run, line, cwd=directory, check=True, capture_output=True)
    return {"work": work, "size": size, "seconds": duration}
