"""Makes a recipe write what it computes, so that runs can be compared without the harness."""

import pickle

import torch
from sharding import full, summed


class Dumping:
    """Each rank writes whole tensors, keyed by step, kind and name."""

    def whole(self, weight, tensor):
        tensor = full(tensor.detach()).double().clone()
        if weight not in self.cuts:
            return tensor
        axis, index, shape = self.cuts[weight]
        return summed(tensor.new_zeros(shape).index_copy(axis, index, tensor), self.model_group)

    def values(self):
        return {name: self.whole(each, each) for name, each in self.named.items()}

    def keep(self, kind, tensors):
        self.kept |= {(self.step + 1, kind, name): each for name, each in tensors.items()}

    def keep_gradients(self, kind):
        found = {name: each for name, each in self.named.items() if each.grad is not None}
        self.keep(kind, {name: self.whole(each, each.grad) for name, each in found.items()})

    def keep_buffers(self, kind):
        self.keep(kind, {name: each.double().clone() for name, each in self.model.named_buffers()})

    def set_up(self):
        super().set_up()
        self.kept, self.step = {}, -1
        self.named = dict(self.model.named_parameters(remove_duplicate=False))
        self.before = self.values()
        self.keep("start", self.before)
        self.keep_buffers("start")

    def loss_sum(self, outputs, piece):
        self.rows += piece["row"].tolist()
        for name, each in outputs.items():
            self.outputs.setdefault(name, []).append(each.detach().double())
        return super().loss_sum(outputs, piece)

    def backward(self, loss):
        self.loss = self.loss + loss.detach().double()
        super().backward(loss)

    def rescale(self, count):
        super().rescale(count)
        mean = summed(self.loss, self.data_group) / self.f.data_ranks
        self.keep("loss", {"loss": mean * self.late_factor(count)})
        self.keep_gradients("gradient")

    def train_step(self, batch):
        self.rows, self.outputs, self.loss = [], {}, 0.0
        super().train_step(batch)
        rows = self.gathered(self.rows)
        order = torch.tensor([row for each in rows for row in each]).argsort(stable=True)
        for name, pieces in self.outputs.items():
            self.keep("output", {name: torch.cat(self.gathered(torch.cat(pieces)))[order]})
        after = self.values()
        self.keep("update", {name: after[name] - self.before[name] for name in after})
        self.keep_buffers("buffer")
        self.before = after

    def update(self):
        if self.f.clip:
            self.keep_gradients("clipped gradient")
        super().update()

    def gathered(self, value):
        if self.data_group is None:
            return [value]
        found = [None] * self.f.data_ranks
        torch.distributed.all_gather_object(found, value, self.data_group)
        return found

    def train(self, steps):
        super().train(steps)
        self.dump_folder.mkdir(parents=True, exist_ok=True)
        arrays = {key: each.numpy() for key, each in self.kept.items()}
        path = self.dump_folder / f"rank{self.data_rank}-{self.model_rank}.pickle"
        path.write_bytes(pickle.dumps(arrays))
