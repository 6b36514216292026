"""Keeps a script as it is once it has done its imports, and starts each run as a copy of that.

Importing is most of what a short run costs. A process offers to be the template as it imports the
framework, and again after the libraries that follow. The supervisor takes the last offer that all
ranks can make. The two speak through files in a folder of the command's.
"""

import contextlib
import functools
import gc
import importlib
import os
import random
import sys
import time
from pathlib import Path

from parity.subjects.script.orders import VARIABLE, Orders

FOR_THE_COMMAND, FOR_THE_RANKS = "PARITY_SCRIPT_TEMPLATE", "PARITY_SCRIPT_TEMPLATES"
"""The variable that names the folder, for a plain `python` command and for a launcher's."""
LOG, EXIT, LOG_OF = "command.log", "exit", "PARITY_SCRIPT_LOG_OF"
_OF_A_RANK = ("LOCAL_RANK", "ACCELERATE_MIXED_PRECISION")
"""A launcher gives its processes one of these variables."""
_RESTARTED_IN_A_COPY = "jemalloc_bg_thd"
"""pyarrow's allocator has this thread, and is made to be forked."""


class Template:
    def __init__(self) -> None:
        self._folder, self._size = _role()
        self._offers = 0
        self.is_copy = False

    def offer(self, imports: str = "") -> None:
        """Returns in each copy, with its orders in the environment; or else as it was called."""
        if not self._folder:
            return
        if imports and _has_one_thread():
            with contextlib.suppress(Exception):  # the script will meet that itself, if it needs it
                importlib.import_module(imports)
        offer, self._offers = self._offers, self._offers + 1
        can = _has_one_thread() and not _has_open_files()
        tell(self._folder / f"{offer}.{os.getpid()}.offer", str(self._size * can))
        if _awaited(self._folder / f"{offer}.answer"):
            self._serve(self._folder)

    def _serve(self, folder: Path) -> None:
        gc.freeze()
        state, cwd, run = random.getstate(), os.getcwd(), 0
        while child := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            tell(Path(Orders.of_this_process().folder) / f"{os.getpid()}.{EXIT}", str(status))
            os.environ[VARIABLE] = _awaited(folder / f"{(run := run + 1)}.orders")
        self.is_copy = True
        random.setstate(state)  # Python seeds it anew in a copy
        if run:
            self._folder = None
            os.chdir(cwd)  # each run has new files under the same paths
            _log_anew()
            _meet_without_the_launcher()


@functools.cache
def of_this_process() -> Template:
    return Template()


def tell(path: Path, text: str) -> None:
    with contextlib.suppress(OSError):  # the job is over, and its folder gone
        (draft := path.with_name(f".{path.name}.draft")).write_text(text)
        draft.rename(path)


def _role() -> tuple[Path | None, int]:
    """The folder and the number of ranks, if nothing but this process has to be done for a run."""
    if sys.platform != "linux":
        return None, 0
    if folder := os.environ.pop(FOR_THE_COMMAND, ""):
        # The command's own process is the leader of a session, or the child of a shell that is.
        leader, is_a_shell = os.getsid(0), _of_parent("cmdline").startswith(b"/bin/sh\0-c\0")
        is_command = leader == os.getpid() or (leader == os.getppid() and is_a_shell)
        return Path(folder) if is_command else None, 1
    if FOR_THE_RANKS not in os.environ or not (own := {*_OF_A_RANK} & os.environ.keys()):
        return None, 0
    folder, inherited = os.environ.pop(FOR_THE_RANKS), b"\0" + _of_parent("environ")
    is_launched = any(f"\0{each}=".encode() not in inherited for each in own)
    is_launched &= os.path.realpath(f"/proc/{os.getppid()}/exe") == os.path.realpath(sys.executable)
    return Path(folder) if is_launched else None, int(os.environ.get("WORLD_SIZE", "1"))


def _awaited(path: Path) -> str:
    """Its text. The process ends if the supervisor does."""
    supervisor = Orders.of_this_process().supervisor
    while not os.path.exists(path):  # between two runs, no file can be seen
        try:
            os.kill(supervisor, 0)
        except ProcessLookupError:
            os._exit(0)
        time.sleep(0.02)
    return path.read_text()


def _log_anew() -> None:
    os.environ.pop(LOG_OF, None)
    with (Path(Orders.of_this_process().folder) / LOG).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def _meet_without_the_launcher() -> None:
    """It has ended with the first run, and so has the store that it kept for its ranks."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
        os.environ["MASTER_PORT"] = os.environ["PET_MASTER_PORT"]
    os.environ.pop("TORCHELASTIC_ERROR_FILE", None)


def _has_one_thread() -> bool:
    """A copy would have none of the others, and might wait for them."""
    names = []
    for each in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((each / "comm").read_text().strip())
    return len(names) - names.count(_RESTARTED_IN_A_COPY) == 1


def _has_open_files() -> bool:
    """All copies would share their positions, and a socket's peer would take them for one."""
    found = (each for each in Path("/proc/self/fd").iterdir() if int(each.name) > 2)
    return any(each.is_file() or each.is_socket() for each in found)


def _of_parent(name: str) -> bytes:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{os.getppid()}/{name}").read_bytes()
    return b""
