"""Execution of the book's chapters: parameters, cache, scoreboard, notebooks and sweeps."""

import lazy_loader

from planewise.paths import PROJECT_ROOT

# The names in __init__.pyi load on first use, so that Quarto's hooks start quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# `chapters/figures` imports as `planewise.book.figures`, from a checkout and from a wheel.
__path__.append(str(PROJECT_ROOT / "chapters"))
