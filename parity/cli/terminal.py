"""The terminal, which may be a pipe that closes early or a window that is gone."""

import os
import sys

from rich.console import Console


class Terminal(Console):
    """If nobody is reading, the run goes on to write its reports."""

    def __init__(self) -> None:
        super().__init__(highlight=False, markup=False, emoji=False)

    def on_broken_pipe(self) -> None:
        self.quiet = True
        silence(sys.stdout.fileno())


def silence(*descriptors: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        for each in descriptors:
            os.dup2(nowhere.fileno(), each)
