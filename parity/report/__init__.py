"""Reads, merges and renders results. Nothing here imports NumPy or a deep-learning framework."""

from parity.report.merging import merge
from parity.report.reading import read_results
from parity.report.writing import write_reports

__all__ = ["merge", "read_results", "write_reports"]
