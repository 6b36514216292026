"""`parity run`."""

from pathlib import Path
from typing import Any

import click

from parity.cli import options
from parity.cli.options import FILE


@click.command(short_help="Run cases on one device and sharded, and judge the difference.")
@options.targets
@options.backend
@options.engine
@options.world_size
@options.mesh
@options.dtype
@options.optimizer
@options.mode
@options.steps
@options.accumulate
@options.seed
@click.option("--device", default="cpu", metavar="cpu|cuda", help="Of both sides.  [default: cpu]")
@click.option("--tf32", is_flag=True, help="On cuda, allow TF32, which has 16 bits' precision.")
@click.option("--profile", default="quick", metavar="quick|full", help="How much of the catalogue.")
@options.keyword
@click.option("--case", "label", metavar="LABEL", help="Only this one, such as 'dense[units=13]'.")
@click.option("-n", "workers", default="auto", metavar="WORKERS", help="[default: auto]")
@options.timeout
@options.out
@click.option("--resume", is_flag=True, help="Keep the verdicts that are in --out already.")
@click.option("--strict", is_flag=True, help="Fail on inconclusive and skip too.")
@click.option("--data", type=FILE, help="Inputs and y, as .npz, .npy or .safetensors.")
@options.layout
@click.option(
    "--layers", type=int, metavar="N", help="Of hf:// models, keep N blocks: first and last."
)
@click.option("--known-failures", type=FILE, help="A TOML file of expected failures.")
@click.option("--reference-backend", default="jax", metavar="NAME", help="For cross-backend.")
@click.option("--atol", type=float, help="Use fixed tolerances; the one left out is 0.")
@click.option("--rtol", type=float)
@options.unsafe
def run(
    targets: tuple[str, ...],
    keyword: str | None,
    label: str | None,
    workers: str,
    timeout: float,
    out: Path,
    resume: bool,
    strict: bool,
    known_failures: Path | None,
    unsafe: bool,
    **flags: Any,
) -> None:
    """Run each TARGET on one device and sharded, and judge the difference.

    A TARGET is a case file or folder, a .keras file, file.py:function, or hf://owner/name. With
    none, those in [tool.parity] of pyproject.toml run, or else the built-in catalogue. Lists are
    separated by commas, and the run is their product.

    Exit status: 0 all is well; 1 a job failed; 2 bad usage or input, or nothing passed.
    """
    from parity.cli import session
    from parity.session.selection.choose import Request

    settings = options.settings_from(flags)
    request = Request(targets, settings, keyword, label, known_failures, safe_mode=not unsafe)
    raise SystemExit(session.run(request, workers, timeout, out, strict, resume))
