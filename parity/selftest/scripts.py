"""Plans and runs the jobs that `parity script` judges: torch cases, other runs, and jax."""

import importlib.util
import json
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from parity.core.axes import SCRIPT_ENGINE
from parity.core.jobs import Case, Job, Source
from parity.core.mesh import Mesh
from parity.core.results import Result
from parity.selftest.faults import JAX_SCRIPTS, LOADERS, OTHER_RUNS, Planted
from parity.session.selection.settings import Settings
from parity.session.selection.targets import label
from parity.subjects import TorchModule
from parity.subjects.script.job import run_script
from parity.subjects.script.request import Script
from parity.subjects.script.running.command import Commands

ENGINE = SCRIPT_ENGINE
_SCRIPTS = {
    "torch": Path(__file__).with_name("train.py"),
    "jax": Path(__file__).with_name("jax_train.py"),
}
_PORT = Path(__file__).with_name("port.py")
_ON_TWO_RANKS = ("evaluated", "resumed")

# Where a script first shows a fault, if that is not where a case does.
_SEEN_ELSEWHERE: dict[str, dict[str, Any]] = {
    # The weights or buffers are wrong before step 1.
    "replicas_start_apart": {"check": "start"},
    "buffer_uninitialised": {"check": "start", "place": "waves.frequencies"},
    "shards_made_equal": {"check": "placement", "place": "experts.*"},
    # It is only a cast.
    "narrow_partial_sums": {"check": "precision", "place": "blocks.1.mlp.down (forward)"},
    # A script's judge finds where local shards lie, so it sees an earlier layer.
    "statistic_of_one_shard": {"place": "blocks.1.mlp.norm"},
    "stale_weights": {"place": "blocks.1.mlp.up"},
    # The candidate clips by hand, so its gradients are read after clipping.
    "clip_misses_shards": {"check": "gradient"},
    "clip_counts_replicas": {"check": "gradient"},
    "clip_on_one_rank": {"check": "gradient"},
    # A script shows its rate, and not its scheduler.
    "schedule_n_times": {"check": "update", "place": "*"},
    # No optimizer has the weights that the forward pass reads.
    "runs_unsharded": {"check": "update"},
}
# A script does not catch these two. Dropout is off, so the first never acts. In the second the
# ranks take different numbers of steps, and the job ends in a timeout.
_UNSEEN = ("same_dropout_mask", "skip_unshared")


def plan(cases: Sequence[tuple[Planted, Job]], settings: Settings) -> list[tuple[Planted, Job]]:
    """The script reloads no checkpoint, declares no layout, and scales no loss for float16."""
    planned = []
    for planted, job in cases:
        if job.engine == TorchModule.engine_name and job.dtype != "mixed_float16":
            cannot_show = planted.check in ("checkpoint", "placement") or planted.name in _UNSEEN
            if planted.name in _SEEN_ELSEWHERE or not cannot_show:
                planted = replace(planted, **_SEEN_ELSEWHERE.get(planted.name, {}))
                planned.append((planted, _as_script(planted, job)))
    # Rounding plays no part in a loader's faults, so they have one dtype.
    if any(job.dtype == "float32" for _, job in planned):
        case = Case("", "loader", "loader", "A loader", Source("pickle"))
        job = Job(case, "torch", steps=4, seed=settings.seed)
        planned += [(planted, _as_script(planted, job)) for planted in LOADERS]
        for kind, table in OTHER_RUNS.items():
            case = Case("", kind, kind, f"A {kind} run", Source("pickle"))
            mesh = Mesh((2 if kind in _ON_TWO_RANKS else 1,))
            job = Job(case, "torch", mesh=mesh, steps=2, seed=settings.seed)
            planned += [(planted, _as_script(planted, job)) for planted in table]
    if has_optax() and any((job.backend, job.dtype) == ("jax", "float32") for _, job in cases):
        for way, table in JAX_SCRIPTS.items():
            case = Case("", way, way, f"A step under {way}", Source("pickle"))
            job = Job(case, "jax", mesh=Mesh((2,)), steps=2, seed=settings.seed)
            planned += [(planted, _as_script(planted, job)) for planted in table]
    return planned


def has_optax() -> bool:
    return importlib.util.find_spec("optax") is not None


def _as_script(planted: Planted, job: Job) -> Job:
    """It gets a name of its own, so that the `-k` which reruns a case chooses only that case."""
    name = f"{job.case.name}_script"
    op = f"{job.case.op.partition(':')[0]} in a script: {planted.text}"
    case = Case(
        _SCRIPTS[job.backend].name, name, label(name, planted.arguments), op, Source("pickle")
    )
    return replace(job, case=case, engine_name=ENGINE)


class Runner:
    """All jobs of a backend have the same two commands, which read from a file what to train."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._commands = timeout, Commands()
        self._file = self._commands.new_folder() / "job.json"

    def run(self, planted: Planted, job: Job) -> Result:
        wanted = {"case": job.case.name.removesuffix("_script"), "fault": planted.name}
        axes = {"mesh": job.mesh.sizes, "dtype": job.dtype, "seed": job.seed}
        self._file.write_text(json.dumps(wanted | axes))
        file = _PORT if wanted["case"] == "ported" else _SCRIPTS[job.backend]
        command = shlex.join([sys.executable, str(file), str(self._file)])
        script = Script(command, f"{command} sharded", job.steps, self._timeout, mesh=job.mesh)
        if wanted["case"] == "resumed":
            script = replace(script, then=f"{command} sharded resumed")
        if wanted["case"] == "evaluated":
            script = replace(script, metrics={"validation": r"validation (\S+)"})
        if job.backend == "jax":
            script = Script(command, command, job.steps, self._timeout, world_size=job.world_size)
        again = ["parity", "selftest", "-k", job.id, "--dtype", job.dtype, "--seed", str(job.seed)]
        own = {"id": job.id, "op": job.case.op, "case": job.case.name, "world_size": job.world_size}
        result = run_script(script, self._commands)
        return result.model_copy(update=own | axes | {"reproduce": shlex.join(again)})

    def close(self) -> None:
        self._commands.close()
