"""`mpirun` and `mpiexec`, of Open MPI, MPICH and Intel MPI."""

import os
import re
import shutil
from typing import ClassVar

from parity.core.errors import UsageError
from parity.subjects.script.launchers.launcher import Here, Launcher, is_local, names_other_hosts

_PER_HOST = ("N", "npernode", "ppn", "perhost", "npersocket", "pernode", "rankfile", "rf")
_TWO_VALUES = ("mca", "gmca", "omca", "pmixmca", "gpmixmca", "prtemca", "genv", "env")
_ONE_VALUE = (
    *("n", "host", "hostfile", "x", "wdir", "wd", "path", "prefix", "launcher", "bootstrap"),
    *("map_by", "rank_by", "bind_to", "genvlist", "envlist", "output", "output_filename"),
)
"""Those whose value may well be the name of a program."""


class Mpirun(Launcher):
    FLAGS = frozenset(
        {"allow_run_as_root", "oversubscribe", "use_hwthread_cpus", "tag_output", "pernode"}
        | {"report_bindings", "display_map", "genvall", "envall", "prepend_rank", "l", "q", "v"}
    )
    ALIASES: ClassVar = {
        **dict.fromkeys(["np", "c"], "n"),
        **dict.fromkeys(["H", "hosts", "hostlist"], "host"),
        **dict.fromkeys(["f", "machinefile", "default_hostfile"], "hostfile"),
    }

    def set_ranks(self, ranks: int) -> None:
        if self.has("app", "configfile") or any(each.text == ":" for each in self.script):
            raise UsageError("mpirun starts several programs here, so give --reference COMMAND too")
        self.put("-n", ranks)
        self.drop("host", "hostfile", *_PER_HOST)
        if self.value("map_by").startswith("ppr:"):
            self.drop("map_by")

    def has_other_hosts(self) -> bool:
        hosts = [each.partition(":")[0] for each in self.value("host", "localhost").split(",")]
        return not all(map(is_local, hosts)) or names_other_hosts(self.value("hostfile"))

    def fit(self, here: Here) -> None:
        defaults = {
            "MASTER_PORT": str(here.port),
            # More ranks than cores, in Open MPI 4 and 5.
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
            "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        }
        self.environment |= {name: os.environ.get(name, text) for name, text in defaults.items()}

    def _split(self, word: str) -> tuple[str, str | None]:
        name, equals, value = word.partition("=")
        return name, value if equals else None

    def _count_values(self, name: str) -> int:
        """The options are many and differ by maker, so an unknown one goes by what follows it."""
        following = self.script[0].text if self.script else ""
        if name in _TWO_VALUES:
            return 1 if "=" in following else 2
        if name in _ONE_VALUE:
            return 1
        is_program = re.search(r"python[\d.]*$", following) or shutil.which(following)
        return 0 if is_program else super()._count_values(name)
