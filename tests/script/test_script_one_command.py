"""`parity script -- COMMAND`, which derives the reference."""

import json
import shlex
import socket

import pytest
from click.testing import CliRunner

from parity.cli import cli
from parity.subjects.script.launchers.commands import fitted, has_other_hosts, on_ranks
from parity.subjects.script.launchers.launcher import Here
from parity.subjects.script.launchers.shell import as_text
from parity.subjects.script.request import Script

ARGUMENTS = " train.py --nproc-per-node 8 -n 8 --num_processes=8 --num_gpus 8 'a  b' \"$X\" 2>&1"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    (tmp_path / "fsdp.yaml").write_text("distributed_type: FSDP\nnum_processes: 4\n")
    (tmp_path / "cpu.yaml").write_text(
        "distributed_type: 'MULTI_CPU'\nnum_processes: 2\nuse_cpu: true\nmpirun_hostfile: null\n"
    )
    (tmp_path / "hosts.json").write_text('{\n  "num_machines": 2,\n  "num_processes": 16\n}')
    (tmp_path / "hosts").write_text(
        "# two of them\nfirst.invalid slots=2\nsecond.invalid slots=2\n"
    )


@pytest.mark.parametrize(
    "pattern",
    [
        "torchrun --nproc-per-node [2|1]",
        "torchrun --standalone --nproc_per_node=[gpu|1] --nnodes=1",
        "torchrun --stand --nproc-p [auto|1] -r3 --tee 3",
        "torchrun [|--nproc_per_node 1 ]--standalone",
        "torchrun --nproc-per-node=[$(nvidia-smi -L | wc -l)|1]",
        'torchrun \\\n  --nproc_per_node ["$N"|1] \\\n  --master_port 1234',
        "torchrun --nnodes [2|1] [--node-rank 1 --rdzv_endpoint=a:1 |]--nproc-per-node [8|1]",
        "torchrun --nproc-per-node [2|1] -m",
        "torchrun --nproc-per-node [2|1] --no-python python",
        "/opt/env/bin/python3.12 -u -W ignore -m torch.distributed.run --nproc-per-node [2|1]",
        "python -mtorch.distributed.launch --use_env --nproc_per_node=[2|1]",
        "A='x y' env -u B C=1 timeout 60 nice -n 5 torchrun --nproc-per-node [2|1]",
        "cd src && uv run --with deepspeed --no-sync torchrun --nproc-per-node [2|1]",
        "uv run -m torch.distributed.run --nproc-per-node [2|1]",
        "conda run -n deepspeed --no-capture-output .venv/bin/torchrun --nproc-per-node [2|1]",
        "pip show deepspeed; bash -lc 'torchrun --nproc-per-node [2|1] a.py'; python",
        "accelerate launch [--multi_gpu |]--num_processes [2|1] --mixed_precision bf16",
        "accelerate-launch --num-processes=[2|1][ --multi-gpu|] -q",
        "accelerate launch [|--num_processes 1 ]--config_file fsdp.yaml",
        "accelerate launch [|--num_machines 1 --num_processes 1 ]--config_file=hosts.json",
        "python -m accelerate.commands.launch --use_fsdp --num_processes [2|1]",
        "deepspeed[| --num_gpus 1]",
        "deepspeed --no_local_rank --num_gpus=[4|1][ --num_nodes 2 -H hosts|]",
        "ds --num_accelerators [4|1] --module",
        "deepspeed --include localhost:2[,3|]",
        "deepspeed -ilocalhost:2[,3|]",
        "deepspeed [--exclude=localhost:0|--num_gpus 1]",
        "mpirun -np [2|1] python",
        "mpirun [|-n 1 ]--oversubscribe python",
        "mpirun.openmpi --mca btl ^openib -x PATH --map-by node --new --n [4|1] python",
        "mpiexec -genv A 1 -genv B=2 [-ppn 2 -hosts a,b |]-n [4|1] python",
        "python",
        "python -m trainer --launcher torchrun",
        "env A=1 trainer --strategy deepspeed",
    ],
)
def test_the_reference_is_the_same_command_on_one_rank(pattern):
    """`[this|that]` is what the candidate has, and what the reference has in its place."""
    first, *rest = pattern.split("[")
    sides = [first, first]
    for each in rest:
        choices, _, both = each.partition("]")
        sides = [a + b + both for a, b in zip(sides, choices.rsplit("|", 1), strict=True)]
    assert on_ranks(sides[0] + ARGUMENTS, 1) == sides[1] + ARGUMENTS


@pytest.mark.parametrize(
    ("typed", "run"),
    [
        ("torchrun --nproc-per-node gpu", "torchrun --nproc-per-node 2"),
        ("torchrun --master_port=29500", "torchrun --master_port=7"),
        (
            "torchrun --rdzv-backend c10d",
            "torchrun --rdzv_endpoint localhost:7 --rdzv-backend c10d",
        ),
        ("torchrun --nnodes 2 --master_port 1", "torchrun --nnodes 2 --master_port 1"),
        ("deepspeed -i localhost:1,2,3", "deepspeed --master_port 7 --num_gpus 3"),
        (
            "accelerate launch --cpu",
            "accelerate launch --main_process_port 7 --multi_gpu --num_processes 2",
        ),
        (
            "accelerate launch --config_file cpu.yaml",
            "accelerate launch --main_process_port 7 --multi_gpu --config_file cpu.yaml",
        ),
        (
            "accelerate launch --config_file fsdp.yaml",
            "accelerate launch --main_process_port 7 --config_file fsdp.yaml",
        ),
    ],
)
def test_a_launcher_gets_its_ranks_and_a_port_without_gpus(typed, run):
    assert fitted(typed + ARGUMENTS, Here(port=7, gpus=2))[0] == run + ARGUMENTS


@pytest.mark.parametrize(
    ("launcher", "needs_them"),
    [
        ("torchrun --nnodes 2:4", True),
        ("torchrun --nnodes 1:4", False),
        ("accelerate launch --config_file hosts.json", True),
        ("deepspeed --hostfile hosts", True),
        ("deepspeed --hostfile hosts --include localhost:0", False),
        ("mpirun -H localhost:2 python", False),
        ("mpirun -machinefile hosts python", True),
    ],
)
def test_other_hosts_are_noticed(launcher, needs_them):
    assert has_other_hosts(launcher + ARGUMENTS) == needs_them


def test_words_mean_to_the_shell_what_they_were():
    words = ["A=b c", "python", "it's.py", "$HOME", "x=*"]
    assert as_text(words).startswith("A='b c' ")
    assert shlex.split(as_text(words)) == words


def test_the_command_to_run_again_keeps_its_form_and_hides_a_credential():
    def again(*words):
        return Script("", as_text(words), steps=3, typed=words, is_derived=True).command()

    assert again("torchrun", "a b.py") == "parity script --steps 3 -- torchrun 'a b.py'"
    assert again("torchrun a.py") == "parity script --steps 3 -- 'torchrun a.py'"
    # As one word, in which the report can find the value and put a variable for it.
    assert again("a.py", "--api-key", "s3cr3t-v4lue").endswith("-- 'a.py --api-key s3cr3t-v4lue'")


@pytest.fixture
def one_command(tmp_path, spelled):
    def one_command(command, *options):
        words = ["script", *options, "--", *shlex.split(spelled(command))]
        done = CliRunner().invoke(cli, words)
        (result,) = json.loads((tmp_path / "reports/results.json").read_text())["results"]
        assert result["reproduce"] == shlex.join(["parity", *words])
        assert done.exit_code == (result["status"] != "pass")
        return result, done.stdout

    return one_command


TINY = """
import os, sys, torch
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
assert os.environ.get("WORLD_SIZE") in sys.argv[1:] or not sys.argv[1:], "not so many"
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(2):
    model(torch.ones(2, 2)).sum().backward()
    optimizer.step()
"""
TORCHRUN = "{python} -m torch.distributed.run --nproc-per-node"


@pytest.mark.needs("torch")
def test_torchrun_is_judged_though_its_port_is_taken(one_command):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        taken.listen()
        port = f"--master-port {taken.getsockname()[1]}"
        result, printed = one_command(f"{TORCHRUN} 2 {port} {{examples}}/script_training.py")
    assert result["status"] == "pass", result
    assert [each["ranks"] for each in result["sides"].values()] == [1, 2]
    assert f"--nproc-per-node 1 {port}" in printed.splitlines()[0]


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        ("{python} tiny.py", "error", "trains on one rank"),
        ("{python} {here}/several.py 2", "error", "has 2 ranks, and no option of a launcher"),
        pytest.param(
            f"{TORCHRUN} 2 tiny.py 2",
            "error",
            "runs on 2 ranks, and not on one",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            f"{TORCHRUN} 2 tiny.py 3",
            "crash",
            "The candidate exited with status 1",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_without_a_reference_it_says_what_to_give(one_command, tmp_path, command, status, said):
    (tmp_path / "tiny.py").write_text(TINY)
    (tmp_path / "form.txt").write_text("all-reduce")
    result, _ = one_command(command)
    assert (result["status"], said in result["message"]) == (status, True), result
    assert ("parity script --reference" in result["message"]) == (status == "error")


@pytest.mark.needs("accelerate")
def test_accelerate_starts_its_ranks_without_gpus(one_command, tmp_path):
    """Told by the cheapest job there is: one whose script refuses a single rank."""
    (tmp_path / "tiny.py").write_text(TINY)
    result, _ = one_command("{python} -m accelerate.commands.launch --num_processes 2 tiny.py 2")
    assert "runs on 2 ranks, and not on one" in result["message"], result
