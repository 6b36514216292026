import pytest

from parity.core.results import Result, Results

CHECKS = ("placement", "forward", "loss", "gradient", "update")


def _job(op="Dense", backend="jax", status="pass", case="plain", **fields):
    axes = {"engine": "tensor-parallel", "world_size": 2, "dtype": "float32"} | {
        axis: fields.pop(axis) for axis in ("engine", "world_size", "dtype") if axis in fields
    }
    checks = dict.fromkeys(CHECKS, "pass")
    if status in ("fail", "known-failure"):
        checks |= {"gradient": "fail", "update": "fail"}
    elif status == "inconclusive":
        checks["update"] = "inconclusive"
    elif status != "pass":
        checks = {}
    name = f"{op.lower()}.py::{case}-{backend}-{'-'.join(map(str, axes.values()))}-sgd-auto"
    usual = {"id": name, "optimizer": "sgd", "mode": "auto", "seed": 0, "steps": 2, "k": 4}
    usual |= {"checks": checks, "reproduce": f"parity run -k '{name}'"}
    return Result(op=op, case=case, backend=backend, status=status, **axes, **usual | fields)


@pytest.fixture(scope="session")
def job():
    """Builds a result, with the checks that its status implies."""
    return _job


@pytest.fixture(scope="session")
def hostile_run():
    """Markup, formulas, unprintable characters and non-finite numbers, wherever they can go."""
    text = "=1+</script><!--<img src=x onerror=alert(1)>|`*a*`[b](c) @d [/red] \x00\x1b[2J\udc80\n#"
    nan, inf = float("nan"), float("inf")
    figures = dict.fromkeys(("gap", "floor", "ratio", "max_abs", "cosine"), nan) | {"max_rel": inf}
    heat_map = {"rows": text, "columns": text, "shape": (1, 2), "values": [[nan, inf]]}
    tensor = {"check": "gradient", "name": text, "step": 1, "status": "fail", "note": text}
    weight = {"name": text, "shape": (2,), "state": "split", "local_shapes": [(1,)], "reason": text}
    failed = _job(
        op=text,
        case=text,
        status="fail",
        message=text,
        diagnosis=[text],
        notes=[text],
        details=text,
        reproduce=f"parity run '```\n{text}'",
        first_divergence={"check": "gradient", "tensor": text, "step": 1},
        tensors=[tensor | figures | {"heat_map": heat_map}, tensor],
        plan=[weight],
        ratios={"gradient": nan, "update": inf},
        collectives={text: 1},
        drift=[0, nan, inf],
        seconds=nan,
    )
    jobs = [failed, _job(backend="../" + text, dtype=text, sensitivity={"loss": inf})]
    environment = {"commit": text, "versions": {text: text}, "odd": nan}
    return Results(results=jobs, problems=[text], environment=environment)


@pytest.fixture(autouse=True)
def _no_step_summary(monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
