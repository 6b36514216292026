"""How ranks that share no folder hear of each other: through their process group's store.

That takes no collective, so it can't meet one of the script's.
"""

import contextlib
import uuid

import torch.distributed as dist

_RUN, _DONE = "parity/run", "parity/done"


class Meeting:
    def __init__(self) -> None:
        self._store, self._size = dist.distributed_c10d._get_default_store(), dist.get_world_size()
        self.run = bytes(self._store.compare_set(_RUN, "", uuid.uuid4().hex)).decode()
        """The same on all ranks, and in no other run."""

    def finish(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.add(_DONE, 1)

    def all_done(self) -> bool:
        """The store goes with its host, and then there is nobody left to wait for."""
        try:
            return self._store.add(_DONE, 0) >= self._size
        except RuntimeError:
            return True


def meeting() -> Meeting | None:
    """None without a process group, or with one that has no working store, as MPI's may."""
    with contextlib.suppress(RuntimeError, ValueError, AttributeError):
        return Meeting() if dist.is_initialized() and dist.get_world_size() > 1 else None
    return None
