"""The `checkpoint` check: reload on another mesh, and take the last step again."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import cast

from parity.calibrate.expectation import Expectation
from parity.calibrate.updates import change
from parity.core.arrays import eps_of, identical, is_float
from parity.core.errors import Skip
from parity.core.keys import Key
from parity.core.pieces import join
from parity.core.sides import Experiment, ResumingCandidate, State
from parity.core.spill import collect
from parity.judge import waivers
from parity.judge.floors import distance
from parity.judge.verdict import Verdict
from parity.loop.proof import Proof


def resume(
    experiment: Experiment,
    verdict: Verdict,
    proof: Proof,
    folder: Path,
    step: int,
    saved: State,
    inexact: Collection[Key],
    expectation: Expectation,
) -> None:
    """The `inexact` variables had replicas that differed by rounding: any of them may come back."""
    saved = {key: each for key, each in saved.items() if not proof.hidden(key)}
    verdict.mesh = mesh = experiment.resume_mesh()
    for each in experiment.wrong_meshes:
        verdict.waive(waivers.OTHER_MESH, step, Key.named("placement", f"the mesh {each}"))
    when = f"after a load {f'on the mesh {mesh}' if mesh.names else f'at world size {mesh}'}: "
    floors = {
        key.under("checkpoint"): distance(saved[key]) * eps_of(saved[key].dtype)
        for key in saved.keys() & inexact
        if is_float(saved[key])
    }
    try:
        with experiment.candidate(mesh) as candidate:
            cast(ResumingCandidate, candidate).restore(folder)
            collect()
            loaded = candidate.state()
            proof.reread(candidate.holdings(), step, when=when)
            verdict.compare(
                step,
                {key.under("checkpoint"): v for key, v in saved.items() if key.role != "seed"},
                {key.under("checkpoint"): v for key, v in loaded.items() if key.role != "seed"},
                floors,
            )
            if verdict.failed():
                return
            seeds = {key: join(loaded.get(key)).first for key in saved if key.role == "seed"}
            del loaded
            candidate.step(expectation.batch)
            after = candidate.state()
    except Skip as reason:
        problem = f"it was not reloaded, since {reason}"
        verdict.fact(Key.named("checkpoint", "the checkpoint"), step, problem, "inconclusive")
        return
    # Seed state is in no checkpoint, so a model that draws would take another step.
    if not all(each is not None and identical(each, saved[key]) for key, each in seeds.items()):
        verdict.note("A checkpoint holds no seed state: the step after the reload is not compared.")
        return
    expected = expectation.stepped
    for key, value in after.items():
        if key.role in ("weight", "slot") and key in expected.trace:
            shown = key.under("checkpoint", "a step after the reload")
            found = join(value).mapped(partial(change, saved, key))
            floor = {shown: expected.floors[key]} if key in expected.floors else {}
            verdict.compare(step, {shown: expected.trace[key]}, {shown: found}, floor)
