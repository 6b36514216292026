"""What can be planted, and where a good judge would point. Nothing here reaches the judge."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from parity.core.records import Check, Divergence


@dataclass(frozen=True)
class Planted:
    name: str
    text: str
    check: Check | None = None
    """The first check that can see it. None for a correct variant."""
    place: str = "*"
    """A glob for the first tensor that can show it; `*` where it touches every weight."""

    @property
    def arguments(self) -> dict[str, str]:
        """Of the case function that plants it."""
        return {} if self.name == "none" else {"fault": self.name}

    def located(self, found: Divergence) -> bool:
        return found.check == self.check and fnmatchcase(found.tensor, self.place)


# The layers between a column split and a row split return local shards, so a fault among them
# can first be seen in the output of the row split.
_MLP, _ATTENTION = "blocks.1.mlp.down", "blocks.1.attention.out"
_GAIN = "blocks.1.attention.q_norm.weight"

FAULTS = (
    Planted("sum_missing", "Forward sum missing after a row split", "forward", _MLP),
    Planted("sum_twice", "Forward sum done twice", "forward", _MLP),
    Planted("bias_on_every_rank", "Bias added on every rank before the sum", "forward", _MLP),
    Planted("mean_for_sum", "Mean in place of the sum", "forward", _MLP),
    Planted("narrow_partial_sums", "Partial sums rounded to a narrower type", "forward", _MLP),
    Planted("fused_cut_whole", "Fused QKV kernel cut as one block", "forward", _ATTENTION),
    Planted("offset_forgotten", "Rank's vocabulary offset forgotten", "forward", "embedding"),
    Planted("statistic_of_one_shard", "Norm statistic taken over one shard", "forward", _MLP),
    Planted("gather_out_of_order", "Gather in the wrong order", "forward", "position"),
    Planted("same_dropout_mask", "Same dropout mask on different shards", "forward", _MLP),
    Planted("padding_in_softmax", "Vocabulary padding enters the softmax", "loss", "loss"),
    Planted("gathered_logits", "Gathered logits fed to a sharded loss", "loss", "loss"),
    Planted("loss_times_n", "Loss scaled by N", "loss", "loss"),
    Planted(
        "input_gradient_unsummed",
        "Input-gradient sum missing before a column split",
        "gradient",
        "blocks.1.norm2.*",
    ),
    Planted(
        "replica_gradient_unsummed", "Replicated weight's gradient not summed", "gradient", _GAIN
    ),
    Planted("gradient_summed_twice", "Gradient summed twice", "gradient", _GAIN),
    Planted(
        "collective_unseen", "Collective invisible to autodiff", "gradient", "blocks.1.mlp.up.*"
    ),
    Planted(
        "wrong_slice_backward", "Backward keeps the wrong slice", "gradient", "position.weight"
    ),
    Planted("tie_broken", "Tied weights come apart", "gradient", "embedding.weight"),
    Planted("clip_misses_shards", "Clip norm misses the other shards", "update"),
    Planted("clip_counts_replicas", "Clip norm counts replicas N times", "update"),
    Planted("clip_on_one_rank", "Clipping on one rank only", "update"),
    Planted("lamb_per_shard", "Lamb's norms taken per shard", "update"),
    Planted("skip_unshared", "Overflow skip not shared between ranks", "update"),
    Planted("stale_weights", "Forward reads the weights of the step before", "forward", _MLP),
    Planted(
        "replicas_start_apart",
        "Replicas initialised differently",
        "replicas",
        "blocks.1.norm1.bias",
    ),
    Planted(
        "fused_merged_wrongly",
        "Fused shards merged wrongly on save",
        "checkpoint",
        "blocks.1.attention.qkv.weight",
    ),
    Planted(
        "one_ranks_slots",
        "One rank's optimizer state restored on all",
        "checkpoint",
        "blocks.1.attention.*:momentum_buffer",
    ),
    Planted("pattern_unmatched", "Layout pattern matches nothing", "placement", "blocks.0.mlp.*"),
    Planted(
        "slots_replicated", "Optimizer slots end up replicated", "placement", "*:momentum_buffer"
    ),
    Planted("runs_unsharded", "The parallel model runs the unsharded one", "placement"),
)

CORRECT = (
    Planted("none", "Nothing planted"),
    Planted("bias_on_rank_0", "Bias added on rank 0 only, before the sum"),
    Planted("reduction_put_off", "Gradient reduction put off until the optimizer"),
    Planted("another_order", "Partial sums added in another order"),
    Planted("lamb", "Nothing planted, with Lamb"),
    Planted("skip_shared", "Nothing planted, with an overflow"),
)

KERAS_FAULTS = (
    Planted("unsharded", "No weight is split", "placement"),
    Planted("bias_twice", "Bias added twice", "forward", "down"),
    Planted("loss_times_n", "Loss scaled by N", "loss", "loss"),
    Planted("gradient_twice", "One layer's gradient doubled", "gradient", "up/*"),
    Planted("rate_over_n", "Learning rate divided by N", "update"),
    Planted("statistics_too_fast", "Moving statistics updated twice", "state", "norm/moving_*"),
    Planted("replicas_apart", "One rank's copy of a weight differs", "replicas", "norm/beta"),
    Planted("slots_lost", "Optimizer state lost on loading", "checkpoint", "*:momentum"),
)

KERAS_CORRECT = (Planted("none", "Nothing planted"),)

ACCUMULATING = (
    Planted("mean_of_means", "Means of unequal pieces averaged", "loss", "loss"),
    Planted("last_micro_batch_only", "Only the last micro-batch counts", "gradient"),
    Planted("running_sum_rescaled", "Running sum rescaled each round", "gradient"),
    Planted("sync_on_first", "Sync on the first micro-batch, not the last", "gradient"),
    Planted(
        "early_weight_unsynced", "Weight of early micro-batches unsynced", "gradient", "rare.*"
    ),
    Planted("wrapper_bypassed", "Wrapper bypassed, so nothing syncs", "gradient"),
    Planted("bucket_reused", "Gradient bucket reused while in use", "gradient", "hidden.weight"),
    Planted("none", "no_sync on all but the last micro-batch"),
    Planted("synced_by_hand", "Gradients synced by hand"),
)

STATEFUL = (
    Planted("own_statistics", "Moving statistics of one rank", "state", "norm.moving_mean"),
    Planted("buffer_uninitialised", "Computed buffer left uninitialised", "forward", "waves"),
    Planted("optimizer_holds_gathered", "Optimizer built on gathered weights", "update"),
    Planted("decay_by_shape", "Flattened weights in the wrong decay group", "update", "*.weight"),
    Planted("dummy_step_counted", "Step that allocates the slots is counted", "update"),
    Planted("schedule_n_times", "Scheduler stepped N times", "state", "scheduler:*"),
    Planted("schedule_reset", "Scheduler reset on resuming", "checkpoint", "scheduler:*"),
    Planted("moments_lost", "Optimizer state lost on resuming", "checkpoint", "*.weight:*"),
    Planted("stream_not_saved", "Random stream not saved", "checkpoint", "noise.position"),
    Planted("stale_master_weights", "Old master weights kept", "checkpoint", "*after the reload)"),
    Planted("none", "DDP with a checkpoint of its own"),
    Planted("master_weights", "Master weights, refreshed on loading"),
    Planted("fsdp1", "Flat, padded parameters (FSDP1)"),
    Planted("fsdp2", "FSDP2"),
    Planted("zero1", "Each weight's slots on one rank (ZeRO-1)"),
)

PIPELINE = (
    Planted("mask_left_behind", "Mask does not follow its micro-batch", "forward", "blocks.2"),
    Planted("loss_not_normalised", "Only the logged loss is normalised", "gradient"),
    Planted(
        "output_gradients_merged", "Two outputs' gradients merged", "gradient", "blocks.2.up.*"
    ),
    Planted("layer_names_collide", "Stages save under the same names", "checkpoint", "blocks.0.*"),
    Planted("none", "GPipe"),
    Planted("1f1b", "1F1B"),
    Planted("own_checkpoint", "Stages save under their layers' own names"),
)

EXPERTS = (
    Planted(
        "expert_gradients_n_times", "Experts' gradients N times too large", "gradient", "experts.*"
    ),
    Planted(
        "placeholder_leaks", "Remote experts' slots leak gradient", "gradient", "router.weight"
    ),
    Planted("idle_expert_skipped", "Idle expert skips momentum and decay", "update", "experts.3.*"),
    Planted("shards_made_equal", "Different experts made equal by DDP", "forward", "output"),
    Planted("none", "Each rank holds its own experts"),
)

CONTEXT = (
    Planted("documents_ignored", "Causal mask in place of the documents'", "forward", "attention"),
    Planted(
        "state_starts_afresh", "Recurrent state restarts on each shard", "forward", "recurrence"
    ),
    Planted("shift_after_cut", "Labels shifted after the cut", "loss", "loss"),
    Planted("divisor_of_wrong_group", "Loss's divisor summed over the wrong group", "loss", "loss"),
    Planted("none", "Sequences cut in blocks"),
)

LOADERS = (
    Planted("same_samples", "Ranks train on the same samples", "data"),
    Planted("own_shuffle", "Each rank slices its own shuffle", "data"),
    Planted("epoch_not_set", "Every epoch has the first one's order", "data"),
    Planted("leftover_repeated", "Leftover samples are repeated", "data"),
    Planted("own_batch_in_context", "Ranks that share sequences get other batches", "data"),
    Planted("resumes_in_first_epoch", "The loader resumes in the wrong epoch", "data"),
    Planted("none", "Uneven batches, two epochs and a resume"),
    Planted("context", "Sequences cut in blocks"),
)
OTHER_RUNS = {
    "packed": (
        Planted("documents_meet", "Packed documents attend to each other", "forward", "attention*"),
        Planted("left_unshifted", "Positions count the left padding", "forward", "position"),
        Planted("none", "Packed against padded"),
        Planted("left", "Left padding against right"),
    ),
    "decoded": (
        Planted("position_lags", "A decoded token's position is one behind", "forward", "position"),
        Planted("none", "Decoding from a cache against a full pass"),
    ),
    "rollout": (
        Planted("padding_counted", "Training counts the prompts' padding", "forward", "*rollout*"),
        Planted("padding_seen", "Training attends to the padding", "forward", "*rollout*"),
        Planted("none", "Training scores what was sampled"),
    ),
    "evaluated": (
        Planted("last_row_dropped", "Evaluation loses a row", "data"),
        Planted("padding_evaluated", "A metric counts the sampler's padding", "metric"),
        Planted(
            "average_stale", "A stale moving average is evaluated", "forward", "*after step 1*"
        ),
        Planted("metric_of_one_rank", "A metric is not reduced", "metric"),
        Planted("none", "Uneven rows, and a reduced metric"),
    ),
    "resumed": (
        Planted("weights_lost", "The weights are not loaded", "checkpoint", "the weights"),
        Planted("moments_lost", "The optimizer's state is not loaded", "checkpoint", "*:step"),
        Planted("schedule_lost", "The schedule starts over", "checkpoint", "*settings"),
        Planted("place_lost", "The data starts over", "data"),
        Planted("none", "All of it carries on"),
    ),
    "ported": (
        Planted("default_epsilon", "Keras' default epsilon in a norm", "forward", "1"),
        Planted("none", "Other names, and transposed kernels"),
    ),
}
JAX_SCRIPTS = {
    "pmap": (
        Planted("same_rows", "Devices train on the same rows", "data"),
        Planted("mean_of_means", "A mean over each device's own tokens", "loss", "loss"),
        Planted("sum_for_mean", "Gradients summed and not averaged", "gradient"),
        Planted("rate_times_n", "The rate grows with the devices", "update"),
        Planted("none", "The batch split, with uneven masks"),
    ),
    "shard_map": (
        Planted("mean_for_sum", "Mean in place of the sum", "loss", "loss"),
        Planted("none", "The hidden layer split"),
    ),
}
"""By the way in which jax_train.py spreads its step."""
