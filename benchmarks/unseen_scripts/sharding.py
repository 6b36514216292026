"""The methods of a recipe that spread the model and its gradients over the ranks."""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from layers import HIDDEN, WIDTH, Attention, FeedForward, layers_of
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, parallel


class SumForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        return summed(x, group)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class SumBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return summed(gradient, ctx.group), None


class CutLinear(nn.Module):
    """The outputs (`axis` 0) or the inputs (`axis` 1) of a linear layer that `index` names."""

    def __init__(self, recipe, whole, axis, index):
        super().__init__()
        self.recipe, self.axis = recipe, axis
        self.weight = nn.Parameter(whole.weight.detach().index_select(axis, index))
        recipe.cuts[self.weight] = (axis, index, whole.weight.shape)
        self.bias = whole.bias
        if axis == 0 and whole.bias is not None:
            self.bias = nn.Parameter(whole.bias.detach()[index])
            recipe.cuts[self.bias] = (0, index, whole.bias.shape)

    def forward(self, x):
        linear = self.recipe.row_linear if self.axis else self.recipe.column_linear
        return linear(x, self.weight, self.bias)


def summed(tensor, group):
    """A copy. Without a group there is one rank."""
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    if group is not None:
        dist.all_reduce(tensor, group=group)
    return tensor


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Sharding:
    mesh = data_group = model_group = None
    data_rank = model_rank = 0

    def join(self, mesh):
        self.mesh = mesh
        if "data" in mesh.mesh_dim_names:
            self.data_group, self.data_rank = mesh.get_group("data"), mesh.get_local_rank("data")
        if "model" in mesh.mesh_dim_names:
            self.model_group = mesh.get_group("model")
            self.model_rank = mesh.get_local_rank("model")

    def parallelize(self, model):
        """Returns what the loop calls."""
        if self.f.tensor == "by_hand":
            self.cut(model)
        if self.f.tensor == "dtensor":
            for mlp in layers_of(model, FeedForward):
                plan = {name: parallel.ColwiseParallel() for name, _ in mlp.named_children()}
                plan["down"] = parallel.RowwiseParallel()
                parallel.parallelize_module(mlp, self.mesh["model"], plan)
        if self.f.data == "fsdp2":
            policy = fsdp.MixedPrecisionPolicy()
            if self.f.precision == "fsdp_policy":
                policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
            for each in (*model.blocks, model):
                fsdp.fully_shard(
                    each, mesh=self.mesh["data"], mp_policy=policy, **self.fsdp_options()
                )
        if self.f.data == "ddp":
            return nn.parallel.DistributedDataParallel(
                model, process_group=self.data_group, **self.ddp_options()
            )
        return model

    def fsdp_options(self):
        return {}

    def ddp_options(self):
        return {}

    def share(self, size):
        return torch.arange(size).chunk(self.f.model_ranks)[self.model_rank]

    def hidden_share(self, name):
        return self.share(HIDDEN)

    def qkv_share(self):
        return torch.cat([self.share(WIDTH) + n * WIDTH for n in range(3)])

    def cut(self, model):
        for each in layers_of(model, Attention):
            each.qkv = CutLinear(self, each.qkv, 0, self.qkv_share())
            each.out = CutLinear(self, each.out, 1, self.share(WIDTH))
        for mlp in layers_of(model, FeedForward) if self.f.model != "experts" else ():
            for name, whole in list(mlp.named_children()):
                axis = 1 if name == "down" else 0
                setattr(mlp, name, CutLinear(self, whole, axis, self.hidden_share(name)))

    def column_linear(self, x, weight, bias):
        return F.linear(SumBackward.apply(x, self.model_group), weight, bias)

    def row_linear(self, x, weight, bias):
        y = SumForward.apply(F.linear(x, weight), self.model_group)
        return y + bias.to(y.dtype)

    def syncing(self, last):
        """Around each micro-batch."""
        if self.f.data == "fsdp2" and self.f.no_sync:
            self.model.set_requires_gradient_sync(last)
        if self.f.data == "ddp" and self.f.no_sync and not last:
            return self.wrapped.no_sync()
        return contextlib.nullcontext()

    def reduce_gradients(self):
        for weight in self.weights if self.f.data == "all_reduce" else ():
            self.average(weight.grad)

    def average(self, gradient):
        dist.all_reduce(gradient, group=self.data_group)
        gradient /= self.f.data_ranks

    def squared_norm(self, weight):
        """Of a weight's whole gradient."""
        square = full(torch.linalg.vector_norm(self.upcast(weight.grad))).square()
        return summed(square, self.model_group) if weight in self.cuts else square
