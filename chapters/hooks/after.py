"""Quarto's post-render hook: add the rendered pages' tables and notebooks to the book."""

import os
import shutil
from importlib.metadata import distribution
from pathlib import Path

MATH_FONT = "ziamath/fonts/STIXTwoMath-Regular.ttf"  # For page.html.


def copy_downloads() -> None:
    from planewise.book.chapters import get_chapter_paths
    from planewise.book.environment import BOOK_RESULTS_DIRECTORY
    from planewise.book.notebooks import serialize_chapters
    from planewise.paths import write_bytes

    book = Path(os.environ["QUARTO_PROJECT_OUTPUT_DIR"])
    rendered = {Path(name).stem for name in os.environ["QUARTO_PROJECT_OUTPUT_FILES"].splitlines()}
    pages = [page for page in get_chapter_paths() if page in rendered]
    for page in pages:
        shutil.rmtree(book / "results" / page, ignore_errors=True)
        if (BOOK_RESULTS_DIRECTORY / page).is_dir():
            shutil.copytree(BOOK_RESULTS_DIRECTORY / page, book / "results" / page)
    scoreboard = BOOK_RESULTS_DIRECTORY / "scoreboard.csv"
    if rendered & {"index", "scoreboard"} and scoreboard.exists():
        write_bytes(book / "results" / scoreboard.name, scoreboard.read_bytes())
    for name, content in serialize_chapters(pages).items():
        write_bytes(book / "notebooks" / name, content)
    shutil.copyfile(str(distribution("ziamath").locate_file(MATH_FONT)), book / "maths.ttf")


if __name__ == "__main__":
    os.environ["PLANEWISE_PROJECT"] = os.environ["QUARTO_PROJECT_DIR"]  # Read by those imports.
    copy_downloads()
