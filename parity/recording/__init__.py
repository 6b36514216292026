"""Traces of runs that we can't launch: recorded by a user's script, and judged elsewhere."""

from parity.recording.recorder import Recorder, record

__all__ = ["Recorder", "record"]
