"""Decides what each seed is, checks it without the harness, and makes its job."""

import itertools
import random
from pathlib import Path

import torch
from effects import distances
from subjects import generate

from parity.core.jobs import Case, Job, Source
from parity.core.mesh import Mesh

FIRST_SEED = {"tuning": 0, "unseen": 1_000_000}
JOBS = 4800
MODELS = 0.1
ROUND = {
    ("correct", "float32"): 30,
    ("correct", "mixed_bfloat16"): 5,
    ("correct", "mixed_float16"): 5,
    ("mutant", "float32"): 5,
    ("mutant", "mixed_bfloat16"): 3,
}
"""What every 48 seeds in a row hold, so that a run that is cut short is a fair sample."""
AGREEMENT = 1e-6
CASE_FILE = Path(__file__).resolve().with_name("subjects.py")


class GeneratorBug(Exception):
    pass


def kind_of(seed):
    kinds = [kind for kind, count in ROUND.items() for _ in range(count)]
    turn, place = divmod(seed % FIRST_SEED["unseen"], len(kinds))
    random.Random(turn).shuffle(kinds)
    return kinds[place]


def in_range(generated, dtype):
    """Whether the reference stays finite in this dtype. One that overflows is drawn again."""
    found = generated.results("reference", getattr(torch, dtype.removeprefix("mixed_")))
    if generated.holds_mask:
        found["y"] = found["y"].clamp(-1)
    return all(value.isfinite().all() for value in found.values())


def planned(half, seed):
    """The seed's job, and what is known of it before it is judged."""
    kind, dtype = kind_of(seed)
    model = random.Random(f"model {seed}").random() < MODELS
    fixed = {"half": half, "seed": seed, "model": model, "mutant": kind == "mutant"}
    for attempt in itertools.count():
        arguments = fixed | {"attempt": attempt}
        generated = generate(**arguments, exact=True)
        if dtype != "mixed_float16" or in_range(generate(**arguments), dtype):
            break
    found = distances(generated, ["rewrite", "candidate"] if kind == "mutant" else ["rewrite"])
    if found["rewrite"] > AGREEMENT:
        raise GeneratorBug(f"seed {seed}: the rewrite is {found['rewrite']:.1e} from the reference")
    mesh = Mesh.of_size(1)
    if model:
        mesh = Mesh.of_size(2) if generated.sharding == "tensor" else Mesh.named({"data": 2})
    source = Source("function", str(CASE_FILE), "subject", arguments=arguments)
    trains = model or generated.facts["operations"][-1].endswith("optimizer")
    op = "training" if trains else "function"
    case = Case(CASE_FILE.name, "subject", f"subject[{seed}]", op, source)
    job = Job(case, "torch", mesh=mesh, dtype=dtype, seed=seed, checkpoint=False, must_split=False)
    facts = {"arguments": arguments, "dtype": dtype, "kind": kind, "effect": found.get("candidate")}
    return job, facts | generated.facts
