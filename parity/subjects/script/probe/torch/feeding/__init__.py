"""Records where a script's data comes from, and feeds the reference the candidate's."""

from typing import Any

from parity.subjects.script.probe.process import Process


class Feeder:
    def __init__(self, process: Process) -> None:
        self._process = process

    def install(self) -> None:
        """Once torch is imported, in the process that will run the script."""

    def at_the_model(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The arguments of a pass that trains."""
        return args, kwargs
