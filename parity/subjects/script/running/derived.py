"""What to tell the user when the reference that was derived from one command will not do."""

from dataclasses import replace

from parity.core.errors import CaseError
from parity.core.wording import count
from parity.subjects.script.launchers.commands import has_launcher, on_ranks
from parity.subjects.script.request import Script
from parity.subjects.script.running.outcome import Unfinished


def check_sharded(script: Script, reference: int, candidate: int) -> None:
    """Given the numbers of ranks. A command that is compared with itself would always pass."""
    if candidate > reference:
        return
    text = str(script.candidate)
    if reference > 1:
        raise CaseError(
            f"The command has {count(candidate, 'rank')}, and no option of a launcher was found "
            "that gives it fewer. Name the launcher in the command, or edit this reference so that "
            f"it trains the same model on fewer ranks: {_with(script, script.reference)}."
        )
    more = on_ranks(text, 2) if has_launcher(text) else "torchrun --nproc-per-node 2 SCRIPT ..."
    advice = f"Start several, as in `parity script -- {more}`."
    if not has_launcher(text):
        advice += " A jax script must spread its step over jax.devices()."
    if more == text:
        advice = "Its launcher was asked for two, so see that the script joins a process group."
    raise CaseError(
        f"The command trains on one rank, so nothing is sharded and nothing was judged. {advice} "
        f"To compare it with another command, give that one: {_with(script, 'COMMAND')}."
    )


def check_world_size(script: Script, ranks: int) -> None:
    if script.world_size not in (None, ranks):
        raise CaseError(
            f"--world-size gave jax {script.world_size} CPU devices, and the candidate trains on "
            f"{count(ranks, 'rank')}. The script must build its mesh from jax.devices(). On torch, "
            "tell the launcher how many ranks to start."
        )


def refuses_one_rank(script: Script, error: Unfinished, ranks: int) -> Unfinished:
    """`error` is the reference's. The candidate has run, on so many `ranks`."""
    text = str(script.candidate)
    message = (
        f"The script runs on {ranks} ranks, and not on one. {error} Give --reference a command "
        "that trains the same model. If an option of the script asks for several ranks, edit it "
        f"here: {_with(script, script.reference)}."
    )
    if has_launcher(text):
        larger = script if ranks > 2 else replace(script, typed=(on_ranks(text, 4),))
        pair = _with(larger, on_ranks(text, 2))
        message += f" If it never runs alone, compare two numbers of ranks: {pair}."
    return Unfinished("error", message, error.details)


def _with(script: Script, reference: str) -> str:
    return f"`{replace(script, reference=reference, is_derived=False).command()}`"
