"""`accelerate launch`. What its options leave open comes from a config file."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from parity.subjects.script.launchers.launcher import Here, Launcher, is_several

_ENGINES = ("multi_gpu", "use_fsdp", "use_deepspeed", "use_megatron_lm", "tpu")
_SETTING = re.compile(r"""^\s*"?(\w+)"?: *["']?([\w.,/-]*\w)""", re.MULTILINE)
"""In YAML or JSON."""


class Accelerate(Launcher):
    FLAGS = frozenset(
        {*_ENGINES, "cpu", "module", "no_python", "quiet", "debug", "same_network", "help"}
        | {"enable_cpu_affinity", "use_parallelism_config", "downcast_bf16", "ipex", "use_xpu"}
        | {"dynamo_use_fullgraph", "dynamo_use_dynamic", "dynamo_use_regional_compilation"}
        | {"tpu_cluster", "no_tpu_cluster", "tpu_use_sudo", "fp8_use_autocast_during_eval"}
    )
    ALIASES: ClassVar = {"m": "module", "q": "quiet", "h": "help"}

    def set_ranks(self, ranks: int) -> None:
        self.put("--num_processes", ranks)
        if ranks == 1:
            self.drop("multi_gpu")  # it insists on two
        if self._setting("num_machines", "1") != "1":
            self.put("--num_machines", 1)
            self.drop("machine_rank", "main_process_ip", "main_process_port", "same_network")

    def has_other_hosts(self) -> bool:
        return is_several(self._setting("num_machines", "1"))

    def fit(self, here: Here) -> None:
        if self._setting("num_machines", "1") != "1":
            return
        self.put("--main_process_port", here.port)
        if not (processes := self._setting("num_processes")) and here.gpus:
            self.put("--num_processes", processes := str(here.gpus))
        if self.has("cpu") or self._setting("use_cpu").lower() == "true":
            self.environment["ACCELERATE_USE_CPU"] = "true"
        has_engine = self.has(*_ENGINES) or self._setting("mpirun_hostfile")
        is_plain = self._setting("distributed_type", "NO").upper() in ("NO", "MULTI_CPU")
        if is_several(processes) and is_plain and not has_engine:
            # Without GPUs it would start one process, whatever the number.
            self.drop("cpu")
            self.add("--multi_gpu")

    def _setting(self, name: str, default: str = "") -> str:
        return self.value(name, self._config.get(name, default))

    @cached_property
    def _config(self) -> dict[str, str]:
        if not self.has("config_file") and self.has("cpu"):
            return {}
        caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
        default = f"{os.environ.get('HF_HOME', f'{caches}/huggingface')}/accelerate"
        path = self.value("config_file", f"{default}/default_config.yaml")
        try:
            text = Path(os.path.expandvars(path)).expanduser().read_text(errors="replace")
        except (OSError, RuntimeError):  # there is none, or accelerate will say so
            return {}
        return {name: value for name, value in _SETTING.findall(text) if value != "null"}
