"""`torchrun`, and the two modules that are the same program."""

import os
from typing import ClassVar

from parity.subjects.script.launchers.launcher import Here, Launcher, is_several

_MEETING = ("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf", "master_addr", "master_port")
_PLACE = ("nnodes", "node_rank", "local_addr")


class Torchrun(Launcher):
    FLAGS = frozenset(
        {"standalone", "module", "no_python", "run_path", "use_env", "virtual_local_rank", "help"}
    )
    ALIASES: ClassVar = {"m": "module", "h": "help"}
    ABBREVIATED = FLAGS | {"nproc_per_node", *_MEETING, *_PLACE}

    def set_ranks(self, ranks: int) -> None:
        self.put("--nproc_per_node", ranks)
        if self._nodes() != "1":
            self.put("--nnodes", 1)
            self.drop("node_rank", "local_addr", *_MEETING)

    def has_other_hosts(self) -> bool:
        return is_several(self._nodes().partition(":")[0])

    def fit(self, here: Here) -> None:
        if here.gpus and self.value("nproc_per_node") in ("gpu", "auto"):
            self.put("--nproc_per_node", here.gpus)
        if self._nodes() not in ("1", "1:1") or self.has("standalone"):
            return
        if self.has("rdzv_backend", "rdzv_endpoint"):
            self.put("--rdzv_endpoint", f"localhost:{here.port}")
        elif self.has("master_port"):
            self.put("--master_port", here.port)

    def _nodes(self) -> str:
        return self.value("nnodes", os.environ.get("PET_NNODES", "1"))
