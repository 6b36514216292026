"""`parity script`."""

import contextlib
import math
import shlex
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from parity.cli import options
from parity.core.errors import UsageError

if TYPE_CHECKING:
    from parity.subjects.script.files.choosing import Files
    from parity.subjects.script.orders import Orders
    from parity.subjects.script.request import Script

_TOLERANCE = click.FloatRange(0, math.inf, max_open=True)


@click.command(short_help="Judge an unedited training script against its run on one device.")
@click.option("--reference", metavar="COMMAND", help="Is trusted.  [default: COMMAND on one rank]")
@click.option(
    "--candidate",
    "candidates",
    multiple=True,
    metavar="COMMAND|DIR",
    help="Trains sharded, or is from --record. Repeat it for a job each.",
)
@click.option("--then", metavar="COMMAND", help="Resumes the candidate, which runs to its end.")
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    metavar="NAME=REGEX",
    help="A number that both commands print, as the regex's group. Repeat it for several.",
)
@click.option(
    "--steps",
    type=click.IntRange(1, 1000),
    metavar="N",
    help="Optimizer steps; each is judged.  [default: 2, or up to 8 until every weight has moved]",
)
@click.option(
    "--dtype",
    type=click.Choice(
        ["bfloat16", "float16", "float32", "mixed_bfloat16", "mixed_float16", "int8"]
    ),
    help="A precision, narrower than the reference's, that the candidate is meant to have.",
)
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "stand-in", "cuda"]),
    default="auto",
    help="Where both sides run.  [default: as they ask, with stand-ins for GPUs that are missing]",
)
@click.option(
    "--world-size",
    type=click.IntRange(2, 64),
    metavar="N",
    help="jax's CPU devices in the candidate; the reference has one.  [default with -- COMMAND: 2]",
)
@click.option("--same-data", is_flag=True, help="Never feed the reference the candidate's rows.")
@options.out
@click.option("--layout", type=options.FILE, help="Where shards lie, if that can't be found out.")
@click.option("--mesh", metavar="AXIS=N,...", help="Names for the ranks, and for --layout's axes.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=300,
    metavar="SECONDS",
    help="For each run of a command.  [default: 300]",
)
@click.option("--seed", default=0, show_default=True, help="For a script that sets none.")
@click.option("--strict", is_flag=True, help="Exit with status 1 if the result is inconclusive.")
@click.option("--atol", type=_TOLERANCE, metavar="X", help="Use fixed tolerances.")
@click.option("--rtol", type=_TOLERANCE, metavar="X")
@click.option(
    "--files",
    "way",
    type=click.Choice(["auto", "overlay", "clone"]),
    default="auto",
    help="How each run gets files of its own.  [default: an overlay if possible]",
)
@click.option(
    "--writable",
    type=options.FILE,
    multiple=True,
    metavar="DIR",
    help="A folder that runs may really change, such as a cache. Repeat it for several.",
)
@click.option("--record", type=options.FILE, metavar="DIR", help="Only record COMMAND, into DIR.")
@click.argument("words", nargs=-1, metavar="[-- COMMAND]")
def script(
    reference: str | None,
    candidates: tuple[str, ...],
    then: str | None,
    metrics: tuple[str, ...],
    steps: int | None,
    dtype: str | None,
    device: str,
    world_size: int | None,
    same_data: bool,
    out: Path,
    layout: Path | None,
    mesh: str | None,
    timeout: float,
    seed: int,
    strict: bool,
    atol: float | None,
    rtol: float | None,
    way: str,
    writable: tuple[Path, ...],
    record: Path | None,
    words: tuple[str, ...],
) -> None:
    """Run a training script in one process and sharded, and judge the difference.

    \b
    parity script -- torchrun --nproc-per-node 2 train.py
    parity script --reference "python train.py" \\
                  --candidate "torchrun --nproc-per-node 4 train.py --tp 2"

    For torchrun, accelerate launch, deepspeed and mpirun, the reference is the same command on one
    rank, unless you give another, which may have several. A jax script runs on one CPU device and
    on --world-size of them.

    The script needs no edits. Both commands run in the current folder, the reference several
    times, and each is stopped after --steps optimizer steps. What they write is thrown away.

    Exit status: 0 it passes; 1 it fails, crashes or can't be judged; 2 bad usage, or inconclusive.
    """
    if any(each is not None and math.isnan(each) for each in (timeout, atol, rtol)):
        raise UsageError("--timeout, --atol and --rtol take numbers, and not nan")

    from parity.core.files.layout import read_layout
    from parity.core.mesh import Mesh
    from parity.judge.constants import SCRIPT_STEPS
    from parity.subjects.script.files.choosing import Files
    from parity.subjects.script.launchers.shell import as_text
    from parity.subjects.script.orders import Orders
    from parity.subjects.script.request import Script

    dtype = dtype and dtype.removeprefix("mixed_")
    files = Files(way, writable)
    if record:
        if reference or candidates or then or metrics or not words:
            raise UsageError("--record takes one command and no other: --record DIR -- COMMAND")
        orders = Orders(str(record), steps or SCRIPT_STEPS, seed, device=device, gpus=2)
        orders = replace(orders, jax_devices=world_size or 0)
        raise SystemExit(_record(as_text(words), orders, timeout, files))
    if words and candidates:
        raise UsageError(f"unexpected {words[0]!r}: put each command in quotes")
    is_derived = bool(words) and reference is None
    if words:
        candidates = (as_text(words),)
        reference = _on_one_rank(candidates[0]) if is_derived else reference
    if not (reference and reference.strip() and candidates and all(map(str.strip, candidates))):
        raise UsageError(
            "give -- COMMAND, or give both --reference COMMAND and --candidate COMMAND"
        )
    axes, rules = Mesh.named(mesh) if mesh else None, read_layout(layout) if layout else {}
    sides = [Path(each) if _is_folder(each) else each for each in candidates]
    first = Script(
        reference, sides[0], steps, timeout, seed, axes, rules, layout, atol, rtol, files, dtype
    )
    first = replace(first, device=device, same_data=same_data, typed=words, is_derived=is_derived)
    first = replace(first, world_size=world_size, then=then, metrics=_by_name(metrics))
    scripts = [replace(first, candidate=each) for each in dict.fromkeys(sides)]
    raise SystemExit(_judge(scripts, out, strict))


def _by_name(metrics: tuple[str, ...]) -> dict[str, str]:
    found = dict(each.partition("=")[::2] for each in metrics)
    if len(found) < len(metrics) or not all(name and regex for name, regex in found.items()):
        raise UsageError(r"give each --metric a name of its own, as in --metric 'val=val (\S+)'")
    return found


def _on_one_rank(command: str) -> str:
    from parity.core.credentials.hiding import Credentials
    from parity.subjects.script.launchers.commands import has_other_hosts, on_ranks

    if _is_folder(command):
        raise UsageError(f"{command} is a folder: give --reference COMMAND too")
    reference = on_ranks(command, 1)
    if has_other_hosts(command):
        here = Credentials().in_command(on_ranks(command, 2))
        raise UsageError(
            "the command needs other hosts. Record it on each with --record DIR -- COMMAND, or "
            f"judge it on this one: parity script -- {here}"
        )
    return reference


def _judge(scripts: "list[Script]", out: Path, strict: bool) -> int:
    from parity.cli import session
    from parity.cli.terminal import Terminal
    from parity.core.credentials.hiding import Credentials
    from parity.core.results import Results
    from parity.core.wording import compared, printable
    from parity.report.ownership import check_folder
    from parity.session.outcome import environment, exit_status
    from parity.subjects.script.job import run_scripts

    check_folder(out)
    console, started = Terminal(), time.monotonic()

    def progress(text: str) -> None:
        console.print(f"[{time.monotonic() - started:3.0f} s] {text}", style="dim", soft_wrap=True)

    if scripts[0].is_derived:
        shown = Credentials().in_command(scripts[0].reference)
        console.print(printable(f"The reference is: {shown}"), soft_wrap=True)
    results = Results(partial=True, environment=environment())
    try:
        with contextlib.closing(run_scripts(scripts, progress)) as finished:
            for result in finished:
                results.results.append(result)
                remarks = [f"{result.status}: {result.id}"] if len(scripts) > 1 else []
                remarks += [f"Note: {each}" for each in result.notes]
                remarks += [f"Not exercised: {each}" for each in result.unexercised]
                remarks += [f"Tensors compared: {compared(result)}."] if result.compared else []
                remarks += [result.details, result.message if result.status == "pass" else ""]
                text = "\n".join(["", *filter(None, remarks), ""])
                console.print(printable(text), soft_wrap=True)
        results.partial = False
    finally:  # whatever ends a later job, the verdicts so far are kept
        if results.results:
            session.publish(results, out, console)
    return exit_status(results, strict)


def _is_folder(text: str) -> bool:
    try:
        return Path(text).is_dir()
    except OSError:  # a command may be too long for a file's name
        return False


def _record(command: str, orders: "Orders", timeout: float, files: "Files") -> int:
    from parity.core.credentials.hiding import Credentials
    from parity.subjects.script.running.record import NotRecorded, record

    try:
        ranks = record(command, orders, timeout, files)
    except NotRecorded as problem:
        click.echo(f"parity: {problem}", err=True)
        return 1
    if ranks and len(ranks) < (size := ranks[0].header.world_size):
        click.echo(
            f"The folder has {len(ranks)} of {size} ranks so far. If the hosts share no folder, "
            "copy the others' files into it."
        )
    words = ["--reference", Credentials().in_command(_suggested(command))]
    words += ["--candidate", orders.folder]
    click.echo(f"Recorded. Judge it with: parity script {shlex.join(words)}")
    click.echo("It holds the model's weights and rows of its data: share it as you would those.")
    return 0


def _suggested(command: str) -> str:
    from parity.subjects.script.launchers.commands import has_launcher, on_ranks

    with contextlib.suppress(UsageError):
        return on_ranks(command, 1) if has_launcher(command) else "COMMAND"
    return "COMMAND"
