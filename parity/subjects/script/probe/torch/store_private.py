"""The file through which ranks meet, under `init_method="file://..."`."""

import contextlib
import os
import time

import torch.distributed as dist


def touch() -> None:
    """What was last written before training is lent to later runs, whose ranks would then wait
    for those of this one."""
    if dist.is_available() and dist.is_initialized():
        store = dist.distributed_c10d._get_default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if isinstance(store, dist.FileStore):
            time.sleep(0.02)  # a file's time moves on only at a tick of the clock
            with contextlib.suppress(OSError):
                os.utime(store.path)
