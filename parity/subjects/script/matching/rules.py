"""`--layout`: where a shard lies, for a weight whose values can't tell."""

import re
from collections.abc import Mapping, Sequence

from parity.core.errors import CaseError
from parity.core.mesh import Mesh
from parity.subjects.script.matching.search import Cut

Shape = tuple[int, ...]


class Rules:
    def __init__(
        self, layout: Mapping[str, Sequence[str | None]], mesh: Mesh, guesses: bool = False
    ) -> None:
        """With `guesses`, a weight with no rule is taken to be cut where it is shorter."""
        self._layout, self._mesh, self.guesses = layout, mesh, guesses

    def guessing(self) -> "Rules":
        return Rules(self._layout, self._mesh, guesses=True)

    def unused(self, names: Sequence[str]) -> list[str]:
        return [each for each in self._layout if not any(re.search(each, n) for n in names)]

    def cut(self, name: str, whole: Shape, rank: int, shapes: Mapping[int, Shape]) -> Cut | None:
        """`shapes` are those of the ranks that hold a part. The parts lie end to end."""
        pattern = next((each for each in self._layout if re.search(each, name)), None)
        local, index = shapes[rank], []
        if pattern is not None:
            axes = self._layout[pattern]
        elif self.guesses and len(local) == len(whole):
            last = self._mesh.names[-1] if self._mesh.names else "world"
            axes = [None if a == b else last for a, b in zip(local, whole, strict=True)]
        else:
            return None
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
