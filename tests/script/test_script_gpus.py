"""Scripts that are written for GPUs, on a machine that has none or too few."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from parity.core.errors import CaseError
from parity.subjects.script.running.allotment import Allotment

pytestmark = pytest.mark.needs("torch")

SPELLINGS = "{{torchrun}} --nproc-per-node {} {{here}}/gpus/spellings.py {}"
DEMANDING = "{python} {here}/gpus/demanding.py"


@pytest.mark.parametrize("flags", ["", pytest.param("--float16", marks=pytest.mark.slow)])
def test_every_way_to_ask_for_a_gpu(judge, flags):
    result = judge(SPELLINGS.format(1, flags), SPELLINGS.format(2, flags), device="stand-in")
    assert result.status == "pass", result
    assert {each.device for each in result.sides.values()} == {"stand-in"}
    assert "2 ranks on 1 device" in result.message
    assert "GradScaler, memory statistics, NCCL, pinned memory" in result.message


@pytest.mark.slow
def test_batch_norm_that_is_not_synchronised_fails(judge):
    result = judge(*(SPELLINGS.format(ranks, "--unsynchronised") for ranks in (1, 2)))
    assert (result.status, result.first_divergence.layer) == ("fail", "norm"), result


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("fsdp2", "pass"),
        pytest.param("fsdp1", "pass", marks=pytest.mark.slow),
        pytest.param("compiled bfloat16", "pass", marks=pytest.mark.slow),
        pytest.param("fsdp2 summed", "fail", marks=pytest.mark.slow),
    ],
)
def test_a_script_that_starts_a_rank_for_each_gpu(judge, words, status):
    command = f"{{python}} {{here}}/gpus/wrappers.py {words}"
    result = judge(command, command, device="stand-in")
    assert result.status == status, result
    assert [each.ranks for each in result.sides.values()] == [1, 2]
    assert "flash_attn" in result.sides["candidate"].stood_in
    assert "repeatability" not in result.message


@pytest.fixture
def demand(judge, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def demand(form, **options):
        Path("form.txt").write_text(form)
        return judge(DEMANDING, f"{DEMANDING} again", **options)

    return demand


@pytest.mark.parametrize(
    ("form", "device", "kind"),
    [
        ("", "auto", "stand-in"),
        ("", "cpu", "cpu"),
        ("two", "auto", "stand-in"),
        ("graph", "auto", "cpu"),
    ],
)
def test_both_sides_get_one_kind_of_device(demand, form, device, kind):
    result = demand(form, device=device)
    assert result.status == "pass", result.message
    assert [each.device for each in result.sides.values()] == [kind, kind]
    assert f"Both ran on {'the CPU' if kind == 'cpu' else 'stand-in GPUs'}." in result.message


@pytest.mark.parametrize(
    ("form", "device", "named"),
    [
        ("graph insists", "auto", "needs a CUDA graph, for which there is no stand-in"),
        ("kernel", "stand-in", "needs the Triton kernel scale_rows,"),
        ("apex", "stand-in", "needs apex,"),
        ("fused-dense", "stand-in", "needs flash_attn.ops.fused_dense,"),
        ("extension", "stand-in", "needs a GPU's kernel for ours::fused,"),
        ("insists", "cpu", "Linear(4, 2).to(device)`, and under --device cpu nothing"),
    ],
)
def test_what_has_no_stand_in_is_named(demand, form, device, named):
    result = demand(form, device=device)
    assert result.status == "error", result
    assert named in result.message and "--record" in result.message


def test_a_scripts_own_bug_is_still_a_crash(demand):
    assert demand("bug").status == "crash"


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    def have(count):
        listed = "".join(f"echo 'GPU {each}: A card (UUID: GPU-{each})'\n" for each in range(count))
        (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{listed}")
        program.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return have


@pytest.mark.parametrize(
    ("count", "candidates", "device", "seen"),
    [
        (1, ["torchrun --nproc-per-node 2 t.py"], "stand-in", 2),
        (2, ["torchrun --nproc-per-node 2 t.py"], "auto", 2),
        (2, ["torchrun --nproc-per-node=2 t.py", "deepspeed --num_gpus 4 t.py"], "stand-in", 2),
        (2, ["accelerate launch --num_processes 3 t.py"], "stand-in", 3),
        (1, ["python t.py"], "stand-in", 2),
        (3, ["CUDA_VISIBLE_DEVICES=0,1,2,3 python t.py"], "stand-in", 4),
    ],
)
def test_real_gpus_are_used_only_if_each_rank_can_have_one(gpus, count, candidates, device, seen):
    gpus(count)
    allotment = Allotment("auto", "python t.py", candidates)
    assert allotment.orders_for("python t.py", True) == {"device": device, "gpus": 1}
    assert allotment.orders_for(candidates[0], False) == {"device": device, "gpus": seen}


def test_cuda_is_refused_where_there_are_too_few(gpus, monkeypatch):
    gpus(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(CaseError, match="needs 2 GPUs, and nvidia-smi shows 1"):
        Allotment("cuda", "a", ["torchrun --nproc-per-node 2 t.py"]).orders_for("a", True)


def test_cuda_is_refused_if_the_scripts_torch_finds_no_gpu(gpus, demand, monkeypatch):
    gpus(2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-none,GPU-such")
    result = demand("", device="cuda")
    assert result.status == "error" and "finds no GPU" in result.message, result


ON_REAL_GPUS = """
import types, torch
from parity.subjects.script.orders import Orders
from parity.subjects.script.probe.torch import stand_in

torch.cuda.device_count = lambda: 8
plain = dict(vars(torch.cuda))
trainer = {"__name__": "transformers.training_args", "torch": torch}
for orders in ({}, {"supervisor": 1}, {"supervisor": 1, "reference": True}):
    stand_in.install(types.SimpleNamespace(orders=Orders("", 1, **orders), mark=print))
    changed = [name for name, each in plain.items() if getattr(torch.cuda, name) is not each]
    print(changed, torch.cuda.device_count(), eval("torch.cuda.device_count()", trainer))
"""


def test_real_gpus_are_left_alone_but_for_their_count():
    printed = subprocess.check_output([sys.executable, "-c", ON_REAL_GPUS], text=True)
    recording, candidate, reference = (each for each in printed.splitlines() if each != "counted")
    assert recording == "[] 8 8"
    assert (candidate, reference) == ("['device_count'] 8 1", "['device_count'] 1 1")


MASKS = """
import types, torch
from parity.subjects.script.orders import Orders
from parity.subjects.script.probe.torch import dropout_private, stand_in

orders = Orders("", 1, device="stand-in")
stand_in.install(types.SimpleNamespace(orders=orders, mark=len, stood_in=set()))
torch.ones(1).cuda()
for cpu, gpu in [(0, 5), (1, 5), (0, 6)]:
    torch.manual_seed(cpu)
    torch.cuda.manual_seed(gpu)
    print(dropout_private.draw_a_mask(1, torch.device("cpu")))
"""


def test_the_gpus_seed_decides_a_dropouts_mask():
    first, same, other = subprocess.check_output([sys.executable, "-c", MASKS]).split()
    assert first == same != other
