"""Locations of the package, the book and user directories, and writes that lose no file."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from planewise.validation import InputError

PACKAGE_ROOT = Path(__file__).resolve().parent
#: Set by the book's Quarto engine to the directory of the project that it renders.
PROJECT_VARIABLE = "PLANEWISE_PROJECT"
#: Contains `chapters/` and `data/`: the project being rendered, a wheel's bundle or the checkout.
PROJECT_ROOT = Path(
    os.environ.get(PROJECT_VARIABLE)
    or (
        PACKAGE_ROOT / "_bundle" if (PACKAGE_ROOT / "_bundle").is_dir() else PACKAGE_ROOT.parents[1]
    )
).resolve()
#: Lists the published files with their digests, to distinguish them from the user's edits.
MANIFEST_NAME = ".planewise-files.json"


def get_cache_directory() -> Path:
    """Return the directory of disposable results."""
    return Path(
        os.environ.get("PLANEWISE_CACHE") or platformdirs.user_cache_dir("planewise")
    ).expanduser()


def get_data_directory() -> Path:
    """Return the directory of downloaded data sets."""
    return Path(
        os.environ.get("PLANEWISE_DATA") or platformdirs.user_data_dir("planewise")
    ).expanduser()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds.

    An `OSError` of the write, such as a full disk, names `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and str(error.filename or temporary_path) == str(temporary_path):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path` as JSON, atomically."""
    write_bytes(path, (json.dumps(content, indent=1) + "\n").encode())


def check_writable(directory: Path) -> None:
    """Create `directory`, and raise `InputError` if no file can be written in it."""
    try:
        write_bytes(directory / ".planewise-write-test", b"0")
        (directory / ".planewise-write-test").unlink()
    except OSError as error:
        raise InputError(
            f"Cannot write in {directory}: {error.strerror}. Choose another location with -o."
        ) from error


def publish_files(files: dict[str, bytes], directory: Path, force: bool = False) -> None:
    """Write `files` to `directory`, and delete an earlier call's other files unless edited."""
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    if not force:
        changed = (name for name in files if _hash_existing(directory / name) != digests[name])
        check_unedited(changed, directory)
    manifest = _read_manifest(directory)
    for name, content in files.items():
        write_bytes(directory / name, content)
    for name in manifest.keys() - files.keys():
        is_inside = (directory / name).resolve().is_relative_to(directory.resolve())
        if is_inside and _hash_existing(directory / name) == manifest[name]:
            (directory / name).unlink()
    write_json(directory / MANIFEST_NAME, digests)


def check_unedited(names: Iterable[str], directory: Path) -> None:
    """Raise `InputError` if `directory` has one of `names` that `publish_files` did not write."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file; the output must be a directory.")
    manifest = _read_manifest(directory)
    edited = [n for n in names if _hash_existing(directory / n) not in (None, manifest.get(n))]
    if edited:
        more = f" and {len(edited) - 3} more" if len(edited) > 3 else ""
        raise InputError(
            f"{directory} contains your own or edited {', '.join(edited[:3])}{more}. "
            "Choose another directory, or pass --force."
        )


def _read_manifest(directory: Path) -> dict[str, str]:
    try:
        return json.loads((directory / MANIFEST_NAME).read_bytes())
    except (FileNotFoundError, ValueError):  # Every existing file then counts as the user's.
        return {}


def _hash_existing(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None
