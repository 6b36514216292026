"""Records where a script's data comes from, and feeds the reference the candidate's."""

from typing import Any

from parity.subjects.script.probe.process import Process
from parity.subjects.script.probe.torch.feeding import generators_private, inputs
from parity.subjects.script.probe.torch.feeding.draws import Draws
from parity.subjects.script.probe.torch.feeding.ledger import Ledger
from parity.subjects.script.probe.torch.feeding.loaders_private import Loaders
from parity.subjects.script.recording import Writer


class Feeder:
    def __init__(self, process: Process) -> None:
        self._process, self._ledger = process, Ledger(process)
        self._draws = Draws(self._ledger)
        self._loaders = Loaders(self._ledger, self._draws)
        self._inputs = inputs.Inputs(self._ledger)

    def install(self) -> None:
        """Once torch is imported, in the process that will run the script."""
        generators_private.tap(self._draws.drawn)
        self._draws.follow_modes()
        self._loaders.install()
        self._process.as_training_begins.append(self._draws.training_begins)
        self._process.as_recording_restarts.append(self._start_over)
        self._process.as_recording_ends.append(self._end)

    def at_the_model(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The arguments of a pass that trains."""
        self._loaders.trained_on()
        return self._inputs.fed(args, kwargs)

    def _start_over(self) -> None:
        self._inputs = inputs.Inputs(self._ledger)
        self._loaders.start_over()
        self._draws.start_over()

    def _end(self, writer: Writer) -> None:
        if not self._process.watched_by:
            self._loaders.end(self._process.began_dry)
            self._draws.end()
            self._ledger.write(writer)
