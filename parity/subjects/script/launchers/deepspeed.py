"""`deepspeed`."""

from typing import ClassVar

from parity.subjects.script.launchers.launcher import Here, Launcher, is_local, names_other_hosts

_HOSTS = ("hostfile", "num_nodes", "node_rank", "master_addr", "no_ssh", "force_multi")


class DeepSpeed(Launcher):
    FLAGS = frozenset(
        {"module", "no_python", "no_local_rank", "no_ssh", "no_ssh_check", "force_multi", "help"}
        | {"save_pid", "bind_cores_to_rank", "elastic_training", "quiet"}
    )
    ALIASES: ClassVar = {
        "H": "hostfile",
        "i": "include",
        "e": "exclude",
        "q": "quiet",
        "h": "help",
        "num_accelerators": "num_gpus",
    }
    ABBREVIATED = FLAGS | {*_HOSTS, *ALIASES, "num_gpus", "include", "exclude", "master_port"}

    def set_ranks(self, ranks: int) -> None:
        self.drop(*_HOSTS)
        if len(slots := self._slots()) >= ranks:  # the other GPUs may be someone else's
            self.put("--include", f"localhost:{','.join(slots[:ranks])}")
        else:
            self._count(ranks)

    def has_other_hosts(self) -> bool:
        if self.has("include"):
            hosts = self.value("include").split("@")
            return not all(is_local(each.partition(":")[0]) for each in hosts)
        hostfile = self.value("hostfile", "/job/hostfile")
        return self.value("num_nodes") != "1" and names_other_hosts(hostfile)

    def fit(self, here: Here) -> None:
        if self.has("no_ssh") or self.has_other_hosts():
            return
        self.put("--master_port", here.port)
        if here.gpus and not self.has("num_gpus"):
            self._count(len(self._slots()) or here.gpus)

    def _count(self, ranks: int) -> None:
        self.drop("include", "exclude")
        self.put("--num_gpus", ranks)

    def _slots(self) -> list[str]:
        """The GPUs of this host that `--include` names, if it names no others."""
        host, _, listed = self.value("include").partition(":")
        slots = listed.split(",")
        return slots if is_local(host) and all(map(str.isdecimal, slots)) else []
