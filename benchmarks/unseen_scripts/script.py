"""The training script of every job. It imports nothing of parity.

    python script.py reference|candidate [--dump FOLDER] [--float64] [--steps N]

The job is read from `job.json` in the working folder after torch is imported, so that one start of
the command serves every job. The candidate's ranks are forked.
"""

import argparse
import json
import os
import socket
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from changes import catalogue
from dumping import Dumping
from recipe import Recipe

JOB, WEIGHTS = "job.json", "pretrained.pt"


def recipe_for(job, side, dumps=False):
    """Both sides have the job's parts. Only the candidate has its rewrites and its mutant."""
    features, names = job["features"], job["features"]["parts"]
    if side == "reference":
        features = features | job["reference"]
    else:
        names = [*filter(None, [job["mutant"]]), *features["rewrites"], *names]
    known = catalogue(job["half"])
    bases = [known[name] for name in names]
    if dumps:
        bases.insert(0, Dumping)
    return type("Training", (*bases, Recipe), {})(SimpleNamespace(**features), WEIGHTS)


def write_job(job, folder):
    (folder / JOB).write_text(json.dumps(job))
    if job["features"]["start"] == "file":
        torch.save(recipe_for(job, "reference").make_pretrained(), folder / WEIGHTS)


def on_rank(rank, recipe, steps, listener):
    shape = {"data": recipe.f.data_ranks, "model": recipe.f.model_ranks}
    size = shape["data"] * shape["model"]
    host, port = listener.getsockname()
    ours = {"master_listen_fd": listener.fileno()} if rank == 0 else {}
    store = dist.TCPStore(host, port, size, is_master=rank == 0, **ours)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    axes = {name: n for name, n in shape.items() if n > 1} or {"data": 1}
    recipe.join(dist.init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes)))
    recipe.train(steps)
    dist.barrier()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("side", choices=["reference", "candidate"])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--dump", type=Path, help="a folder for what each rank computes")
    parser.add_argument("--float64", action="store_true", help="with no casts and no autocast")
    options = parser.parse_args(arguments)
    recipe = recipe_for(json.loads(Path(JOB).read_text()), options.side, bool(options.dump))
    recipe.dump_folder = options.dump
    if options.float64:
        recipe.f.precision = "float64"
    size = recipe.f.data_ranks * recipe.f.model_ranks
    if size == 1 and recipe.f.data != "fsdp2":
        return recipe.train(options.steps)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # the loopback
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if size == 1:
            on_rank(0, recipe, options.steps, listener)
            listener.detach()  # the store closes it
        else:
            shared = (recipe, options.steps, listener)
            torch.multiprocessing.start_processes(on_rank, shared, size, start_method="fork")


if __name__ == "__main__":
    main()
