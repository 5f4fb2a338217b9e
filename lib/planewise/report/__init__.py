"""Inputs and output files of `planewise report`. The analysis is in `chapters/own-data.qmd`."""

from planewise.report.page import write_report

__all__ = ["write_report"]
