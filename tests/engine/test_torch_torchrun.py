import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def torchrun(processes, script, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run(
        [*launcher, *address, Path(__file__).with_name(script), *arguments],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "KERAS_TORCH_DEVICE": "cpu"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert all(f"rank {rank} passed" in done.stdout for rank in range(processes))


@pytest.mark.needs("torch")
def test_two_processes_under_torchrun(tmp_path):
    torchrun(2, "torch_rank.py", tmp_path)


@pytest.mark.needs("torch")
@pytest.mark.slow
def test_two_replicas_of_two_ranks_under_torchrun(tmp_path):
    torchrun(4, "torch_replicas.py", tmp_path)
