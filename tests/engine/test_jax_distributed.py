"""The same script under `jax.distributed`, as two processes on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.needs("jax")
def test_two_processes_train_save_and_load_as_one_device_does(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = Path(__file__).with_name("jax_process.py")
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env.update(KERAS_BACKEND="jax", JAX_PLATFORMS="cpu")
    logs, processes = [tmp_path / f"{index}.log" for index in range(2)], []
    try:
        for index, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, script, str(port), str(index), tmp_path]
                processes.append(subprocess.Popen(command, env=env, stdout=file, stderr=file))
        for process, log in zip(processes, logs, strict=True):
            assert process.wait(timeout=300) == 0, log.read_text()
            assert "agreed" in log.read_text()
    finally:
        for process in processes:
            process.kill()
            process.wait()
