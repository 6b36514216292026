"""Draws the job that each number stands for."""

import random
from types import SimpleNamespace

from changes import Mutant, Part, Rewrite, changes_of

FIRST_ID = {"tuning": 0, "unseen": 1_000_000}
JOBS = 324
"""In a half. Any six in a row are three correct jobs and three mutants, one of each in bfloat16."""
BFLOAT16 = ("autocast", "cast", "fsdp_policy")
LAYOUTS = {  # (data parallelism, its ranks, tensor parallelism, its ranks): how often
    ("ddp", 2, "", 1): 26,
    ("all_reduce", 2, "", 1): 18,
    ("fsdp2", 2, "", 1): 12,
    ("", 1, "dtensor", 2): 12,
    ("", 1, "by_hand", 2): 18,
    ("", 1, "", 1): 10,
    ("ddp", 4, "", 1): 1,
    ("all_reduce", 2, "by_hand", 2): 2,
    ("fsdp2", 2, "dtensor", 2): 1,
}


def ids_of(half):
    return range(FIRST_ID[half], FIRST_ID[half] + JOBS)


def draw_features(rng, bfloat16):
    def chance(share):
        return rng.random() < share

    f = SimpleNamespace(seed=rng.randrange(2**30))
    f.precision = rng.choice(BFLOAT16) if bfloat16 else "float32"
    layouts = [each for each in LAYOUTS if f.precision != "fsdp_policy" or each[0] == "fsdp2"]
    (layout,) = rng.choices(layouts, [LAYOUTS[each] for each in layouts])
    f.data, f.data_ranks, f.tensor, f.model_ranks = layout

    models = ["mlp", "transformer", "transformer", "conv"]
    f.model = rng.choice(models if f.tensor == "dtensor" else [*models, "experts"])
    f.tokens = f.model in ("transformer", "experts")
    f.depth = 1 if f.model == "experts" else rng.choice([1, 1, 2])
    f.activation = rng.choice(["relu", "relu", "gelu", "silu", "tanh"])
    f.outputs = rng.choice(["logits", "logits", "value", "hidden"])
    f.tied = f.tokens and chance(0.3)
    f.dropout = rng.choice([0.0, 0.0, 0.1, 0.25])
    f.attention_dropout = f.tokens and f.tensor != "by_hand" and chance(0.5)

    f.lora = not f.tensor and chance(0.22)
    f.start = rng.choice(["state_dict", "file"]) if f.lora or chance(0.3) else "drawn"
    f.meta = "whole" if chance(0.25) else ""
    if f.data == "fsdp2" and f.start != "drawn" and not (f.tied or f.lora or f.tensor):
        f.meta = "sharded"
    # Shards that are cut by hand can only be found by their values.
    other_seed = f.tensor != "by_hand" and chance(0.2)
    f.weight_seed = f.seed + (7 if other_seed else 0)
    f.seed_per_rank = f.data == "ddp" and chance(0.3)

    f.loader = rng.choice(["blocks", "strided", "sampler"])
    f.padded = chance(0.5)
    f.normalise = rng.choice(["before", "after"] if f.padded else ["mean", "mean", "before"])
    f.accumulate = rng.choice([1, 1, 2] if f.data or f.tensor else [2, 4])
    f.no_sync, f.evaluates, f.checkpointing = chance(0.5), chance(0.25), chance(0.2)

    f.clip = rng.choice(["", "", "", "torch", "torch", "by_hand", "by_hand", "value"])
    f.limit = rng.choice([0.02, 0.1, 0.1, 1.0])
    f.optimizer = rng.choice(["SGD", "SGD", "Adam", "AdamW", "AdamW"])
    f.rate, f.momentum = rng.choice([1e-2, 3e-3, 1e-4]), rng.choice([0.0, 0.9])
    f.decay = rng.choice([0.0, 0.01, 0.1])
    f.schedule = rng.choice(["", "", "warm_up", "warm_up", "cosine", "exponential"])
    f.size = float(f"{10 ** rng.uniform(-4, -0.5):.2g}")
    return f


def draw_changes(rng, f, changes, share):
    """At most one for each area. `f.areas` has those that are taken."""
    names = []
    for name in rng.sample(list(changes), len(changes)):
        change = changes[name]
        if rng.random() < share and change.area not in f.areas and change.fits(f):
            names.append(name)
            f.areas.append(change.area)
    return names


def draw_reference(rng, f):
    """The features in which the reference differs. It runs FSDP2 only for that one's policy."""
    data = "fsdp2" if f.precision == "fsdp_policy" else ""
    found = {"data": data, "data_ranks": 1, "tensor": "", "model_ranks": 1, "meta": ""}
    found |= {"weight_seed": f.seed, "accumulate": 1}
    if (f.data or f.tensor) and rng.random() < 0.3:
        found["accumulate"] = f.accumulate
    if rng.random() < 0.25:
        found["normalise"] = "before"
    if rng.random() < 0.5:
        found["checkpointing"] = False
    return found


def drawn(half, number, attempt=0):
    """A job. A further attempt has the same mutant, but other features and another size.

    Mutants take turns, and so do the parts and rewrites that a correct job must have, so each of
    them occurs in float32 and in bfloat16.
    """
    turn, place = divmod(number - FIRST_ID[half], 6)
    faulty, bfloat16 = place % 2 == 1, place >= 4
    parts, rewrites, mutants = (changes_of(half, each) for each in (Part, Rewrite, Mutant))
    names = list(mutants if faulty else parts | rewrites)
    random.Random(f"{half} {bfloat16}").shuffle(names)
    name = names[(turn if bfloat16 else 2 * turn + place // 2) % len(names)]
    rng = random.Random(f"{number} {attempt}")
    while True:
        f = draw_features(rng, bfloat16)
        f.areas = []
        f.parts = draw_changes(rng, f, parts, 0.25)
        f.rewrites = draw_changes(rng, f, rewrites, 0.12 if faulty else 0.2)
        if mutants[name].fits(f) if faulty else name in f.parts + f.rewrites:
            break
    return {
        "id": number,
        "half": half,
        "dtype": "bfloat16" if bfloat16 else "float32",
        "mutant": name if faulty else None,
        "area": mutants[name].area if faulty else None,
        "features": vars(f),
        "reference": draw_reference(rng, f),
    }
