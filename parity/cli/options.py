"""The options that several subcommands share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from parity.session.selection.settings import Settings

Command = Callable[..., Any]
FILE = click.Path(path_type=Path)


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP, handled as Ctrl-C is. Its argument is the signal."""


def list_option(name: str, text: str) -> Callable[[Command], Command]:
    """Its values are separated by commas. If it is repeated, the lists are joined."""

    def joined(context: click.Context, option: click.Parameter, lists: Sequence[str]) -> str | None:
        return ",".join(lists) if lists else None

    return click.option(name, metavar="LIST", help=text, multiple=True, callback=joined)


targets = click.argument("targets", nargs=-1, metavar="[TARGET]...")
backend = list_option("--backend", "jax, tensorflow, torch.  [default: all installed]")
engine = list_option(
    "--engine",
    "tensor-parallel (the default), tensor-parallel-exact, keras-model-parallel, "
    "keras-data-parallel, mirrored, one-device, central-storage, multi-worker, jit, "
    "cross-backend, or your own.",
)
world_size = list_option("--world-size", "Numbers of ranks, up to 8.  [default: 2]")
mesh = click.option(
    "--mesh",
    multiple=True,
    metavar="AXIS=N,...",
    help="Ranks along named axes, such as data=2,model=2. Repeat it for several meshes.",
)
dtype = list_option("--dtype", "float32 (the default), mixed_bfloat16, mixed_float16.")
optimizer = list_option("--optimizer", "sgd (the default), adam, or another of Keras'.")
mode = list_option("--mode", "auto (as Keras runs on that backend), eager, compiled.")
steps = click.option(
    "--steps", default=2, show_default=True, help="Training steps; each is judged."
)
accumulate = click.option(
    "--accumulate",
    default=1,
    metavar="N",
    help="Send the candidate's batch through in N micro-batches before each step.",
)
out = click.option(
    "--out", type=FILE, metavar="DIR", default="reports", show_default=True, help="Where to write."
)
seed = click.option("--seed", default=0, show_default=True)
keyword = click.option("-k", "keyword", metavar="EXPR", help="As pytest's, over id and op.")
layout = click.option("--layout", type=FILE, help="Weight patterns to axes, as JSON or TOML.")
timeout = click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=300,
    metavar="SECONDS",
    help="How long a job may go without progress.  [default: 300]",
)
unsafe = click.option(
    "--unsafe", is_flag=True, help="Let a .keras file run the code that it holds."
)


def settings_from(flags: dict[str, Any]) -> "Settings":
    from parity.session.selection.settings import Settings

    return Settings.from_flags(flags)
