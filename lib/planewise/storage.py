"""Saving and loading results, with a format version."""

import os
import pickle
from pathlib import Path
from typing import Any

import cloudpickle

from planewise.paths import write_atomically
from planewise.validation import InputError

#: A file is this prefix, the format version, a newline, and a pickle. Format 1 is a bare pickle.
HEADER_PREFIX = b"planewise result, format "
FORMAT_VERSION = 2


def save_result(result: Any, path: str | os.PathLike[str]) -> None:
    """Write a map, a projection or an explanation to a file that later versions can read.

    The write is atomic: if it fails, an existing file at `path` is unchanged. The file holds the
    model, and a map's file also holds its samples.

    Parameters
    ----------
    result : DecisionMap, Projection or Explanation
        Or a list, dict or pipeline that contains them.
    path : str or path-like

    Examples
    --------
    >>> import tempfile
    >>> import planewise as pw
    >>> projection = pw.fit_projection("pca", pw.load_dataset("iris").X)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     pw.save_result(projection, f"{directory}/pca.planewise")
    ...     print(pw.load_result(f"{directory}/pca.planewise").embedding.shape)
    (150, 2)
    """
    with write_atomically(Path(path).expanduser()) as temporary, temporary.open("wb") as file:
        file.write(b"%s%d\n" % (HEADER_PREFIX, FORMAT_VERSION))
        try:
            cloudpickle.dump(result, file)  # Unlike pickle, it stores a notebook's functions.
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise InputError(f"result or its model cannot be pickled: {error}") from error


def load_result(path: str | os.PathLike[str]) -> Any:
    """Read a file written by `save_result`, or by `pickle` or `joblib.dump` in version 0.2.0.

    Loading runs code from the file, as any pickle does. Load only files that you trust.

    Parameters
    ----------
    path : str or path-like

    Returns
    -------
    DecisionMap, Projection or Explanation
    """
    from planewise.migrations import load_format_1

    path = Path(path).expanduser()
    with path.open("rb") as file:
        try:
            if file.read(len(HEADER_PREFIX)) != HEADER_PREFIX:
                return load_format_1(path)
            version = int(file.readline(20))
            if version <= FORMAT_VERSION:
                return pickle.load(file)
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"{path} refers to a class or function that cannot be imported: {error}. "
                "Install or import the code of its model first."
            ) from error
        except Exception as error:  # A damaged pickle can raise any exception.
            raise InputError(f"{path} is damaged, or is not a saved result: {error!r}") from error
    raise InputError(
        f"{path} has format {version}, and this version of planewise reads formats up to "
        f"{FORMAT_VERSION}. Upgrade planewise to open it."
    )
