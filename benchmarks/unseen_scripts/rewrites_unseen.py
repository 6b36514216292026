"""The unseen half's other ways to compute the same. Whoever changes the judge leaves it shut."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from changes import Rewrite
from layers import EXPERTS, Adapted, causal_scores
from recipe import DEVIATION, MEAN
from sharding import SumBackward, SumForward
from torch.utils import checkpoint


class MergedAdapted(Adapted):
    def forward(self, x):
        return self.base(x) + F.linear(x, self.scale * self.b.weight @ self.a.weight)


class AttentionInTwoBlocks(Rewrite, area="attention", when=lambda f: f.tokens):
    def attend(self, q, k, v, rate):
        scores = self.upcast(causal_scores(q, k))
        weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
        kept, v = F.dropout(weights, rate), self.upcast(v)
        total = kept[..., :3] @ v[..., :3, :] + kept[..., 3:] @ v[..., 3:, :]
        return (total / weights.sum(-1, keepdim=True)).to(q.dtype)


class LossInChunks(Rewrite, area="class loss"):
    def class_loss(self, logits, labels):
        chunks = zip(logits.chunk(3), labels.chunk(3), strict=True)
        return sum(F.nll_loss(z.log_softmax(-1), y, reduction="sum") for z, y in chunks)


class EveryExpertOnEveryToken(Rewrite, area="routing", when=lambda f: f.model == "experts"):
    def mix(self, experts, tokens, shares, chosen):
        dense = (F.one_hot(chosen, EXPERTS) * shares[..., None]).sum(1)
        results = torch.stack([each(tokens) for each in experts], 1)
        return (results * dense[..., None]).sum(1).to(tokens.dtype)


class PoolByReshape(Rewrite, area="pool", when=lambda f: f.model == "conv"):
    def pool(self, images):
        return images.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).mean((3, 5))


class StandardisedByProduct(Rewrite, area="inputs", when=lambda f: not f.tokens):
    def standardise(self, inputs):
        return inputs * (1 / DEVIATION) - MEAN / DEVIATION


class RowsInOtherOrder(Rewrite, area="micro-batches"):
    def split(self, batch):
        return super().split({name: each.roll(1, 0) for name, each in batch.items()})


class AdapterProductFirst(Rewrite, area="adapter", when=lambda f: f.lora):
    def make_adapter(self, base):
        return MergedAdapted(base, 2.0)


class DividedBeforeTheSum(Rewrite, area="reduction", when=lambda f: f.data == "all_reduce"):
    def average(self, gradient):
        dist.all_reduce(
            gradient.div_(self.f.data_ranks), group=self.data_group, async_op=True
        ).wait()


class KeptGathered(Rewrite, area="reduction", when=lambda f: f.data == "fsdp2"):
    def fsdp_options(self):
        return {"reshard_after_forward": False}


class BiasSharedOut(Rewrite, area="cut", when=lambda f: f.tensor == "by_hand"):
    def row_linear(self, x, weight, bias):
        share = SumBackward.apply(bias, self.model_group) / self.f.model_ranks
        return SumForward.apply(F.linear(x, weight, share), self.model_group)


class ReentrantCheckpoints(
    Rewrite, area="blocks", when=lambda f: f.checkpointing and not f.lora and f.data != "fsdp2"
):
    def call_block(self, block, x):
        return checkpoint.checkpoint(block, x, use_reentrant=True) if block.training else block(x)


class ClipByLargerOfTwo(Rewrite, area="clipping", when=lambda f: f.clip == "by_hand"):
    def clip_factor(self, norm):
        return self.f.limit / max(norm.item() + 1e-6, self.f.limit)


class GradientsZeroedInPlace(Rewrite, area="clearing"):
    def clear_gradients(self):
        self.model.zero_grad(set_to_none=False)


class GroupForEachWeight(Rewrite, area="groups"):
    def groups(self):
        groups = super().groups()
        return [group | {"params": [each]} for group in groups for each in group["params"][::-1]]


class ExponentialScheduler(Rewrite, area="schedule", when=lambda f: f.schedule == "exponential"):
    def make_schedule(self):
        return torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)


class LoadedByAssignment(
    Rewrite, area="loading", when=lambda f: f.start != "drawn" and f.meta != "sharded"
):
    def load(self, model, state):
        model.load_state_dict(state, strict=False, assign=True)
        self.tie(model)
