"""The job's mesh as jax's, and where each variable and input lies on it."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from parity.core.blocks import splits_of
from parity.core.errors import CaseError, Skip
from parity.core.jobs import Job
from parity.core.keys import Key
from parity.core.sides import Batch, State
from parity.core.wording import count, listed
from parity.frameworks.jax import trees
from parity.subjects.jax import JaxModel
from parity.subjects.jax.model import Model


class Layout:
    def __init__(self, job: Job, subject: JaxModel, batch: Batch) -> None:
        self._batch, self._none_given = batch, subject.shardings is None
        self._specs = _specs_by_prefix(subject)
        used = sorted({axis for spec in self._specs.values() for axis in _axes(spec)})
        # The one axis of a plain world size goes by the name that the specs have for it.
        names = job.mesh.names or (tuple(used) if len(used) == 1 else tuple(job.mesh.sizes))
        known = {*names, *(name for mesh in job.case.options.meshes for name in mesh.names)}
        if unknown := [axis for axis in used if axis not in known]:
            has = f"the mesh is {job.mesh}" if job.mesh.names else "a world size is one axis"
            raise CaseError(
                f"the shardings name the {'axes' if unknown[1:] else 'axis'} {listed(unknown)}, "
                f"but {has}: give each a size with mesh= or --mesh"
            )
        if len(devices := jax.devices()) < job.world_size:
            raise Skip(
                f"the mesh has {job.world_size} ranks, and jax has {count(len(devices), 'device')}"
            )
        self.mesh = jax.sharding.Mesh(np.reshape(devices[: job.world_size], job.mesh.shape), names)
        self.one_device = jax.sharding.Mesh(np.reshape(devices[:1], [1] * len(names)), names)
        """For the reference, whose loss may name the axes in sharding constraints."""
        splits = splits_of(job, subject.shard_inputs, batch, other_axes=names)
        self._cuts = {(each.dim, each.length): each.axes for each in splits}
        self.blocks = {each.dim: each.count(job.mesh) for each in splits}
        """Into how many each dimension of the inputs is cut."""
        self.a_block_each = math.prod(self.blocks.values()) == job.world_size > 1

    def of_inputs(self) -> dict[str, NamedSharding]:
        found = {}
        for name, array in self._batch.items():
            spec = PartitionSpec(*map(self._cuts.get, enumerate(array.shape)))
            found[name] = self._sharding(f"the input {name}", array.shape, spec)
        return found

    def of_variables(self, model: Model, state: State) -> dict[Key, NamedSharding]:
        """A slot lies as its weight does, if it has that shape."""
        for prefix, spec in self._specs.items():
            if _axes(spec) and not any(trees.lies_under(name, prefix) for name in model.keys):
                raise CaseError(
                    f"shardings= has a spec at {prefix}, where params has no array; it has "
                    f"{listed([key.name for key in model.keys.values()], 6)}"
                )
        found = {}
        for name, key in model.keys.items():
            prefixes = [each for each in self._specs if trees.lies_under(name, each)]
            spec = self._specs[max(prefixes, key=len)] if prefixes else PartitionSpec()
            found[key] = self._sharding(key.name, state[key].shape, spec)
        whole = NamedSharding(self.mesh, PartitionSpec())
        for key in state.keys() - found.keys():
            alike = key.weight and state[key].shape == state[key.owner].shape
            found[key] = found[key.owner] if alike else whole
        return found

    def idle_axes(self, variables: Iterable[jax.sharding.Sharding]) -> list[str]:
        """Those along which neither an input nor one of these variables is split."""
        placed = [*variables, *self.of_inputs().values()]
        if not all(isinstance(each, NamedSharding) for each in placed):
            return []
        used = {axis for each in placed for axis in _axes(getattr(each, "spec", ()))}
        return [axis for axis, size in self.mesh.shape.items() if size > 1 and axis not in used]

    def why_whole(self) -> str:
        if self.mesh.size == 1:
            return "the mesh has one device"
        return (
            "no shardings= is given"
            if self._none_given
            else "shardings= leaves it whole on this mesh"
        )

    def _sharding(self, name: str, shape: tuple[int, ...], spec: PartitionSpec) -> NamedSharding:
        """An axis that only another of the case's meshes has splits nothing here."""
        sizes: Mapping[str, int] = self.mesh.shape
        if len(spec) > len(shape):
            raise CaseError(f"{name} has the shape {shape}, which is too short for its spec {spec}")
        if len(set(_axes(spec))) < len(_axes(spec)):
            raise CaseError(f"the spec {spec} of {name} has a mesh axis twice")
        kept = [tuple(axis for axis in _in_entry(entry) if axis in sizes) for entry in spec]
        for dim, axes in enumerate(kept):
            if shape[dim] % (parts := math.prod(sizes[axis] for axis in axes)):
                raise CaseError(
                    f"dimension {dim} of {name} has length {shape[dim]}, which jax can't cut into "
                    f"{parts} equal blocks along {', '.join(axes)}"
                )
        return NamedSharding(self.mesh, PartitionSpec(*(axes or None for axes in kept)))


def _own_specs(params: trees.Tree) -> dict[str, PartitionSpec]:
    """Of the arrays that are sharded already, and of NNX variables that are annotated."""
    leaves = trees.named_leaves(state := trees.pure(params))
    specs = {
        name: each.sharding.spec
        for name, each in leaves
        if isinstance(getattr(each, "sharding", None), NamedSharding)
    }
    if not trees.has_nnx_module(params):
        return specs
    annotated = trees.named_leaves(sys.modules["flax.nnx"].get_partition_spec(state))
    return {name: spec for name, spec in annotated if _axes(spec)} | {
        name: spec for name, spec in specs.items() if _axes(spec)
    }


def _specs_by_prefix(subject: JaxModel) -> dict[str, PartitionSpec]:
    if subject.shardings is None:
        return _own_specs(subject.params)
    given = dict(trees.named_leaves(subject.params))
    specs = {}
    for name, leaf in trees.named_leaves(subject.shardings):
        spec = leaf.spec if isinstance(leaf, NamedSharding) else leaf
        if isinstance(spec, PartitionSpec):
            specs[name] = spec
        elif name not in given or trees.is_array(given[name]):  # a module's settings may stay
            raise CaseError(
                f"shardings= takes PartitionSpecs, and has {type(leaf).__name__}"
                f"{f' at {name}' if name else ''}"
            )
    return specs


def _axes(spec: PartitionSpec) -> list[str]:
    return [axis for entry in spec for axis in _in_entry(entry)]


def _in_entry(entry: object) -> Iterator[str]:
    entries = entry if isinstance(entry, tuple) else (entry,)
    return (each for each in entries if isinstance(each, str))
