"""Loops with no torch optimizer, with steps that don't count, and with ranks of their own."""

import socket
from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("torch")
COMMAND = "{python} {here}/looping.py"


@pytest.fixture(scope="module")
def port():
    """Every run of the candidate uses the same."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@pytest.fixture
def verdict(judge, port):
    def verdict(form, **options):
        Path("form.txt").write_text(form)
        return judge(COMMAND, f"{COMMAND} {port}", **options)

    return verdict


def said(result, words):
    return any(words in each for each in result.notes)


@pytest.mark.parametrize(
    "form",
    [
        "short",
        "autograd",
        "autograd accumulate!",
        "adam accumulate! check-shapes",
        "nesterov",
        "mixed",
        "torch check-shapes early-dry-run!",
        "torch keep",
        "adam keep short",
        "torch spawn",
    ],
)
def test_a_right_loop_passes(verdict, form):
    result = verdict(form)
    assert result.status == "pass", result
    checks = ("data", "forward", "loss", "gradient", "update", "replicas")
    assert {result.checks[each] for each in checks} == {"pass"}
    assert all(each.startswith("These steps reach no") for each in result.unexercised)
    assert not (said(result, "first weights") or said(result, "dry run"))


@pytest.mark.parametrize(
    ("form", "checks"),
    [
        ("sum!", "gradient"),
        ("rate!", "update"),
        ("autograd sum!", "gradient"),
        ("adam unreduced!", "gradient"),
        ("adam sum!", "gradient"),
        ("mixed beta!", "update"),
        ("nesterov unsent!", "replicas"),
        ("torch accumulate! clear-each!", "gradient"),
        ("torch dry-run! sum!", "gradient"),
        ("torch warm-up sum!", "gradient"),
        ("torch warm-up stale-state!", "update"),
    ],
)
def test_a_fault_fails_at_its_check(verdict, form, checks):
    result = verdict(form)
    assert (result.status, result.first_divergence.check) == ("fail", checks), result


def test_a_sum_that_cannot_be_seen_is_no_failure(verdict):
    result = verdict("autograd accumulate! divide-later!")
    assert (result.status, "tensors of its own" in result.message) == ("error", True), result


@pytest.mark.parametrize(
    ("form", "steps"),
    [
        ("torch dry-run!", None),
        ("dry-run accumulate", None),
        ("adam dry-run!", 1),
        ("torch dry-run loader", None),
    ],
)
def test_a_dry_run_is_left_out(verdict, form, steps):
    result = verdict(form, steps=steps)
    assert (result.status, result.checks["loss"]) == ("pass", "pass"), result
    assert said(result, "The candidate begins with a dry run")


@pytest.mark.parametrize("form", ["torch warm-up", "adam warm-up!", "warm-up loader"])
def test_the_steps_after_a_warm_up_are_judged(verdict, form):
    """The warm-up has other rows on each side, so judging that would fail."""
    result = verdict(form)
    assert (result.status, result.checks["forward"]) == ("pass", "pass"), result
    assert said(result, "The candidate takes 5 steps and then puts its first weights back")


def test_what_both_sides_compile_needs_no_compiler(judge, port):
    Path("form.txt").write_text("torch compiled")
    result = judge(f"CXX=/none {COMMAND}", f"CXX=/none {COMMAND} {port}")
    assert result.status == "pass", result
    assert result.compared["forward"][0] == result.compared["forward"][1] > 2
    assert said(result, "Both sides compile a module with inductor")
