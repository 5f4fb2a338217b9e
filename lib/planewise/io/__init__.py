"""Reading of users' table files."""

from planewise.io.parsing import ReadLog, format_count
from planewise.io.reader import cast_to_integers, read_table

__all__ = ["ReadLog", "cast_to_integers", "format_count", "read_table"]
