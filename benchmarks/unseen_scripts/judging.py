"""Puts labelled jobs through the harness, in processes that each have a working folder."""

import contextlib
import multiprocessing
import os
import shlex
import sys
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import script

from parity.subjects.script.job import run_script
from parity.subjects.script.request import Script
from parity.subjects.script.running.command import Commands

COMMAND = shlex.join([sys.executable, str(Path(script.__file__).resolve())])
TIMEOUT = 60.0


def record_of(job, commands):
    script.write_job(job, Path.cwd())
    request = Script(f"{COMMAND} reference", f"{COMMAND} candidate", timeout=TIMEOUT)
    try:
        result = run_script(request, commands=commands)
    except Exception as error:  # a bug of the harness is counted, and the study goes on
        found = {"status": "error", "first_check": None, "message": repr(error), "seconds": 0.0}
        return job | found | {"notes": [], "diagnosis": [], "details": traceback.format_exc()}
    first = next((name for name, each in result.checks.items() if each == result.status), None)
    if result.first_divergence:
        first = result.first_divergence.check
    fields = ("status", "checks", "message", "seconds", "notes", "diagnosis", "details")
    found = {name: getattr(result, name) for name in fields}
    return job | found | {"first_check": None if result.status == "pass" else first}


def work(jobs, taken, results):
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Commands()) as commands,
    ):
        os.chdir(folder)
        while True:
            with taken.get_lock():
                number, taken.value = taken.value, taken.value + 1
            if number >= len(jobs):
                return
            results.send(record_of(jobs[number], commands))


def judged(jobs, workers):
    """Yields each job's record as it ends."""
    context = multiprocessing.get_context("fork")
    taken, running = context.Value("i", 0), {}
    for _ in range(min(workers, len(jobs))):
        ours, theirs = context.Pipe(duplex=False)
        running[ours] = context.Process(target=work, args=(jobs, taken, theirs))
        running[ours].start()
        theirs.close()
    try:
        while running:
            for pipe in wait(list(running)):
                try:
                    yield pipe.recv()
                except EOFError:
                    running.pop(pipe).join()
    finally:
        for process in running.values():
            process.terminate()
            process.join()
