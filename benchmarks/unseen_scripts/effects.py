"""Labels jobs without the harness, by running the script in plain float64."""

import contextlib
import multiprocessing
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
import script
import torch._dynamo  # noqa: F401 - or each run's first optimizer would import it
from plan import drawn

VISIBLE, AGREEMENT = 1e-4, 1e-10
TRUE_ZERO, ROUNDING, LARGEST_GAP = 1e-6, 1e-13, 1e30
ATTEMPTS, TIMEOUT = 12, 120


class GeneratorBug(Exception):
    pass


def _in_folder(folder, arguments):
    os.chdir(folder)
    with open("log", "w") as log:
        os.dup2(log.fileno(), 2)
    script.main(arguments)


def dumps(job, side, steps, float64=True):
    """What each rank computes. The script runs in a fork of this process, which has torch."""
    arguments = [side, "--dump", "dump", "--steps", str(steps)]
    with tempfile.TemporaryDirectory() as name:
        script.write_job(job, folder := Path(name))
        if float64:
            arguments.append("--float64")
        process = multiprocessing.get_context("fork").Process(
            target=_in_folder, args=(folder, arguments)
        )
        process.start()
        process.join(TIMEOUT)
        if process.exitcode != 0:
            process.kill()
            said = (folder / "log").read_text()[-1500:]
            raise GeneratorBug(f"job {job['id']}: the {side} did not finish:\n{said}")
        return [pickle.loads(each.read_bytes()) for each in sorted(folder.glob("dump/*"))]


def rms(array):
    return float(np.sqrt(np.mean(np.square(array))))


def without_rounding_updates(right, other):
    """Adam magnifies a gradient that is only rounding, such as that of attention's key bias."""
    other = dict(other)
    gradients = {key: each for key, each in right.items() if key[1] == "gradient"}
    limit = ROUNDING * max(map(rms, gradients.values()))
    for (step, _, name), gradient in gradients.items():
        theirs, key = other.get((step, "gradient", name)), (step, "update", name)
        if theirs is not None:
            largest = np.maximum(abs(gradient), abs(theirs))
            other[key] = np.where((largest > 0) & (largest < limit), right[key], other[key])
    return other


def largest_gap(pairs):
    """Over pairs of a right and another dump: the largest ‖other − right‖ / ‖right‖, and where.

    A tensor under `TRUE_ZERO` of the largest of its step and kind is measured against that one.
    A missing tensor counts as zeros.
    """
    found = (0.0, "")
    for right, dump in pairs:
        other = without_rounding_updates(right, dump)
        sizes, largest = {key: rms(each) for key, each in right.items()}, {}
        for key, size in sizes.items():
            largest[key[:2]] = max(largest.get(key[:2], 0.0), size)
        for key in right | other:
            a, b, gap = right.get(key, 0.0), other.get(key, 0.0), 1.0
            size, most = sizes.get(key, 0.0), largest.get(key[:2], 0.0)
            with contextlib.suppress(ValueError), np.errstate(all="ignore"):  # other shapes
                apart = rms(b - a)
                scale = size if size > TRUE_ZERO * most else most or apart
                gap = apart / scale if apart else 0.0
            gap = gap if gap < LARGEST_GAP else LARGEST_GAP
            found = max(found, (gap, "step {}, {}, {}".format(*key)))
    return found


def changed(job, **features):
    return job | {"features": job["features"] | features}


def steps_of(job):
    """LoRA's first factor has no gradient until the second has moved, which a warm-up delays."""
    return 3 if job["features"]["lora"] and job["features"]["schedule"] == "warm_up" else 2


def measured(job):
    """The job, with its unmutated candidate's gap to the reference, and its mutant's effect."""
    steps, calm = steps_of(job), changed(job, dropout=0.0)
    same_seed = job["reference"] | {"weight_seed": job["features"]["weight_seed"]}
    right = dumps(calm | {"mutant": None}, "candidate", steps)
    effect, shows = None, None
    if job["mutant"]:
        faulty, unmutated = calm, right
        if job["area"] == "dropout":
            faulty, unmutated = job, dumps(job | {"mutant": None}, "candidate", steps)
        effect, shows = largest_gap(zip(unmutated, dumps(faulty, "candidate", steps), strict=True))
        if effect <= VISIBLE:
            return None
    (reference,) = dumps(calm | {"reference": same_seed}, "reference", steps)
    agreement, where = largest_gap((reference, each) for each in right)
    if agreement > AGREEMENT:
        raise GeneratorBug(f"job {job['id']}: the sides are {agreement:.1e} apart in {where}")
    return job | {"agreement": agreement, "effect": effect, "shows": shows}


def labelled(half, number):
    """A mutant whose effect is not over `VISIBLE` is drawn again."""
    for attempt in range(ATTEMPTS):
        if job := measured(drawn(half, number, attempt)):
            return job
    raise GeneratorBug(f"job {number}: the mutant had no effect in {ATTEMPTS} attempts")
