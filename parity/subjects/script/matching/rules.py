"""`--layout`: where a shard lies, for a weight whose values can't tell."""

import re
from collections.abc import Mapping, Sequence

from parity.core.errors import CaseError
from parity.core.mesh import Mesh
from parity.subjects.script.matching.search import Cut

Shape = tuple[int, ...]


class Rules:
    def __init__(self, layout: Mapping[str, Sequence[str | None]], mesh: Mesh) -> None:
        self._layout, self._mesh = layout, mesh

    def unused(self, names: Sequence[str]) -> list[str]:
        return [each for each in self._layout if not any(re.search(each, n) for n in names)]

    def cut(self, name: str, whole: Shape, rank: int, shapes: Mapping[int, Shape]) -> Cut | None:
        """`shapes` are those of the ranks that hold a part. The parts lie end to end."""
        pattern = next((each for each in self._layout if re.search(each, name)), None)
        if pattern is None:
            return None
        axes, local, index = self._layout[pattern], shapes[rank], []
        if not len(axes) == len(whole) == len(local):
            raise CaseError(f"--layout gives {len(axes)} axes for {name}, whose shape is {whole}")
        for dim, axis in enumerate(axes):
            sizes = {each: shapes[each][dim] for each in self._peers(axis, rank, sorted(shapes))}
            start = sum(size for each, size in sizes.items() if each < rank)
            # With no mesh, neighbouring ranks hold the parts, and the next ones copies.
            start %= whole[dim] if sum(sizes.values()) % whole[dim] == 0 else start + 1
            if start + local[dim] > whole[dim] or (axis is None and local[dim] != whole[dim]):
                raise CaseError(
                    f"--layout's {pattern!r} does not fit {name}: rank {rank} holds {local} of "
                    f"{whole}"
                )
            index.append(range(start, start + local[dim]))
        return Cut(tuple(index))

    def _peers(self, axis: str | None, rank: int, holders: Sequence[int]) -> list[int]:
        if axis is None:
            return [rank]
        if not self._mesh.names:
            return list(holders)
        if axis not in self._mesh.names:
            raise CaseError(f"--layout names the axis {axis!r}, and the mesh is {self._mesh}")
        return [each for each in holders if set(self._mesh.axes_between(rank, each)) <= {axis}]
