"""Argument validation. Each error message names the parameter and its value."""

import math
from collections.abc import Collection
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

MAX_LISTED_OPTIONS = 40


class InputError(ValueError):
    """Invalid input that the caller can correct. The command line prints it as one line."""


def validate_choice[T](name: str, value: T, options: Collection[Any]) -> T:
    """Return `value` if it is one of `options`."""
    if value in list(options):
        return value
    hint = _format_close_match(value, options) + _format_options(options)
    raise InputError(f"Unknown {name} {value!r}.{hint}")


def format_suggestion(value: Any, options: Collection[Any]) -> str:
    """Name the option that resembles `value`, or list all `options`. A space comes first."""
    return _format_close_match(value, options) or _format_options(options)


def _format_close_match(value: Any, options: Collection[Any]) -> str:
    names = {str(option).casefold(): str(option) for option in options}
    matches = get_close_matches(str(value).casefold(), names, n=1)
    return f" The closest is {names[matches[0]]!r}." if matches else ""


def _format_options(options: Collection[Any]) -> str:
    names = [str(option) for option in options]
    omitted_count = len(names) - MAX_LISTED_OPTIONS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return f" Choose from: {', '.join(names[:MAX_LISTED_OPTIONS])}{suffix}." if names else ""


def validate_integer(name: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return `value` as an int in [`minimum`, `maximum`]."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_integer and minimum <= value <= maximum):
        limits = (
            f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum:,}"
        )
        raise InputError(f"{name} must be a whole number {limits}, not {value!r}.")
    return int(value)


def validate_real(
    name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf
) -> float:
    """Return `value` as a finite float in [`minimum`, `maximum`]."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    if not minimum <= float(value) <= maximum:
        limits = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise InputError(f"{name} must be {limits}, not {value!r}.")
    return float(value)


def validate_positive(name: str, value: Any) -> float:
    """Return `value` as a finite float above 0."""
    if validate_real(name, value) <= 0:
        raise InputError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def validate_device(device: str) -> None:
    """Refuse a `device` on which torch cannot allocate a tensor."""
    if device == "cpu":
        return
    try:
        import torch

        torch.zeros(1, device=device)
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"Cannot use device {device!r}: {cause}. Use device='cpu'.") from error
