"""A released import path."""

from parity.traces.recorder import Recorder, record

__all__ = ["Recorder", "record"]
