import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.needs("torch")
def test_two_processes_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run(
        [*launcher, *address, Path(__file__).with_name("torch_rank.py")],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "KERAS_TORCH_DEVICE": "cpu"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert "rank 0 passed" in done.stdout
    assert "rank 1 passed" in done.stdout
