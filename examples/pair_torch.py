"""A hand-sharded MLP on real torch ranks, gradient included: parity run examples/pair_torch.py"""

import numpy as np

import parity


def tensors():
    rng = np.random.default_rng(0)
    shapes = {"x": (8, 16), "up": (16, 24), "down": (24, 16), "cotangent": (8, 16)}
    return {name: rng.standard_normal(shape) for name, shape in shapes.items()}


def reference(t):
    x = t["x"].requires_grad_()
    y = (x @ t["up"]).relu() @ t["down"]
    y.backward(t["cotangent"])
    return {"y": y, "x.grad": x.grad}


@parity.case(backend="torch")
def mlp_with_collectives():
    """Plain tensors: each must be right on every rank."""
    import torch.distributed as dist

    def candidate(t, world):
        up = t["up"].tensor_split(world.size, dim=1)[world.rank]
        down = t["down"].tensor_split(world.size, dim=0)[world.rank]
        partial = reference({**t, "up": up, "down": down})
        totals = {name: each.detach() for name, each in partial.items()}
        for each in totals.values():
            dist.all_reduce(each)
        return totals

    return parity.Pair(tensors(), reference, candidate)


@parity.case(backend="torch")
def mlp_with_dtensors():
    """DTensors: the harness gathers them."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def candidate(t, world):
        mesh = init_device_mesh("cpu", (world.size,))
        split = {"up": Shard(1), "down": Shard(0)}
        return reference(
            {name: distribute_tensor(t[name], mesh, [split.get(name, Replicate())]) for name in t}
        )

    return parity.Pair(tensors(), reference, candidate)
