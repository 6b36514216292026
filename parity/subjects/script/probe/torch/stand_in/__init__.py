"""Runs a script that asks for GPUs on the CPU."""

from parity.subjects.script.probe.process import Process


def install(process: Process) -> None:
    """Once torch is imported, in the process that will run the script."""
