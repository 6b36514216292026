"""Whatever a file holds, its reader gives a value or one line of refusal."""

import contextlib
import io
import json
import re
import tomllib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save, save_file

import parity
from parity.core.errors import UsageError
from parity.core.files import text
from parity.core.files.data import read_data
from parity.core.files.layout import read_layout
from parity.report import reading, write_reports
from parity.session.known_failures import read_known_failures
from parity.session.selection.keywords import matcher
from parity.traces import files
from parity.traces.comparing import compare_traces

seeded = settings(max_examples=120, deadline=None, derandomize=True, database=None)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6)
values = st.recursive(
    scalars,
    lambda v: st.lists(v, max_size=3) | st.dictionaries(st.text(max_size=3), v, max_size=3),
    max_leaves=6,
)
JOB = {
    **dict.fromkeys(("id", "op", "case", "engine", "optimizer"), "x"),
    "backend": "jax",
    "world_size": 2,
    "dtype": "float32",
    "mode": "auto",
    "seed": 0,
    "steps": 2,
    "status": "pass",
    "checks": {"loss": "pass"},
    "mesh": {"data": 2},
    "tensors": [{"check": "loss", "name": "loss", "step": 1, "status": "pass", "ratio": 1.0}],
}
INDEX = {"launch": {"rank": 0}, "finished": 0.0, "backend": "numpy"}
INDEX["entries"] = [{"step": 1, "check": "loss", "name": "x", "copies": 1, "axis": None}]


def trace_with(index):
    metadata = {"parity_format": "1", "parity_index": index}
    return save({"1/loss/x": np.ones(2, "float32")}, metadata)


def saved(write, *arrays, **named):
    write(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def compared(path):
    return compare_traces(path, path, 1e-6, None)


def reported(path):
    write_reports(reading.read_results(path), path.with_name("out"))


SOUND = {
    "layout.json": (read_layout, b'{".*up/kernel": [null, "model"], "b(c|d){2}": ["model"]}'),
    "layout.toml": (read_layout, b'".*up/kernel" = ["", "model"]  # [\n'),
    "known.toml": (
        read_known_failures,
        b'version = 1\n[[failure]]\ncase = "a*"\ncheck = "loss"\nreason = """r"""\n'
        b"world_size = [2]\nmesh = {data = 2}\n",
    ),
    "results.json": (reading.read_results, json.dumps({"schema": 1, "results": [JOB]}).encode()),
    "data.npy": (read_data, saved(np.save, np.ones((2, 2)))),
    "data.npz": (read_data, saved(np.savez_compressed, x=np.ones((2, 2)), y=np.ones(2))),
    "data.safetensors": (read_data, save({"x": np.ones((2, 2), "float32")})),
    "trace.safetensors": (compared, trace_with(json.dumps(INDEX))),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@contextlib.contextmanager
def read_or_refused(path):
    try:
        yield
    except UsageError as error:
        assert path.stem in str(error)


@pytest.mark.parametrize("name", SOUND)
def test_the_sound_files_are_read(folder, name):
    (path := folder / name).write_bytes(SOUND[name][1])
    assert SOUND[name][0](path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SOUND)
@seeded
@given(st.data())
def test_damaged_bytes(folder, name, data):
    read, content = SOUND[name]
    for _ in range(data.draw(st.integers(1, 3))):
        at, cut = data.draw(st.integers(0, len(content))), data.draw(st.integers(0, 2))
        new = data.draw(
            st.binary(max_size=2) | st.sampled_from([b"[", b'"', b"9" * 30, b"-", b"."])
        )
        content = content[:at] + new + content[at + cut :]
    (path := folder / name).write_bytes(content)
    with read_or_refused(path):
        read(path)


def with_another_value(document, data):
    if not isinstance(document, dict | list) or not document or not data.draw(st.integers(0, 7)):
        return data.draw(values)
    keys = list(document) if isinstance(document, dict) else range(len(document))
    key, changed = data.draw(st.sampled_from(keys)), document.copy()
    changed[key] = with_another_value(document[key], data)
    return changed


@seeded
@given(st.data())
def test_any_value_in_a_results_file(folder, data):
    document = {"schema": 1, "results": [with_another_value(JOB, data)]}
    (path := folder / "results.json").write_text(json.dumps(document))
    with read_or_refused(path):
        reported(path)


@seeded
@given(st.data())
def test_any_value_in_a_traces_index(folder, data):
    path = folder / "trace.safetensors"
    path.write_bytes(trace_with(json.dumps(with_another_value(INDEX, data))))
    with read_or_refused(path):
        compared(path)


@seeded
@given(st.lists(st.sampled_from(["a", "b", "and", "or", "not", "(", ")", "=", "x[1]"]), max_size=6))
def test_k_means_what_python_would(words):
    try:
        matches = matcher(" ".join(words))
    except ValueError:
        return
    truth = {"a": "True", "b": "False", "x[1]": "True"}
    assert matches("A x[1]") is eval(" ".join(truth.get(each, each) for each in words))


DEEP = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("layout.json", f'{{"a": {DEEP}}}'),
        ("layout.toml", f"a = {DEEP}"),
        ("known.toml", "a." * 100_000 + "a = 1"),
        ("known.toml", "x = " + "{a = " * 5000 + "1" + "}" * 5000),
        ("results.json", f'{{"schema": 1, "results": [], "x": {"[" * 300}{"]" * 300}}}'),
        ("results.json", f'{{"pad": "{"x" * (5 << 20)}", "x": {DEEP}}}'),
        ("trace.safetensors", trace_with(DEEP)),
    ],
    ids=lambda value: value[:17] if isinstance(value, str) else "",
)
def test_deep_nesting_is_refused(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    with pytest.raises(UsageError, match="more than 100 levels"):
        SOUND[name][0](path)


@pytest.mark.parametrize("name", ["layout.json", "known.toml", "results.json", "data.npy"])
def test_a_huge_file_is_refused_unread(tmp_path, name):
    with (path := tmp_path / name).open("wb") as file:
        file.truncate(50 << 30)
    with pytest.raises(UsageError, match="limit"):
        SOUND[name][0](path)


def test_an_endless_file_is_refused():
    for read in (text.read_json, reading.read_results):
        with pytest.raises(UsageError):
            read(Path("/dev/zero"))


def test_brackets_and_dots_in_text_are_no_nesting(tmp_path):
    noise = "[{." * 200
    toml = (
        f'a = "{noise}\\""  # {noise}\nb = \'{noise}\'\nc = """\n{noise}"""\nd = [{"1.5," * 200}]'
    )
    (path := tmp_path / "a.toml").write_text(toml)
    assert text.read_toml(path) == tomllib.loads(toml)
    (path := tmp_path / "a.json").write_text(json.dumps({f'"{noise}': noise}), "utf-16")
    assert text.read_json(path) == {f'"{noise}': noise}


@pytest.mark.parametrize(
    "pattern", ["(" * 2000 + ")" * 2000, "a{99999999999999999999}", "a" * 20_000], ids=len
)
def test_a_pattern_that_re_cannot_take_is_refused(tmp_path, pattern):
    (path := tmp_path / "layout.json").write_text(json.dumps({pattern: ["model"]}))
    with pytest.raises(UsageError, match=re.escape(pattern[:10])):
        read_layout(path)


def test_60000_keys_are_within_the_limits(tmp_path):
    (path := tmp_path / "layout.json").write_text(
        json.dumps({f"w{n}": [None] for n in range(60_000)})
    )
    assert len(text.read_json(path)) == 60_000


def test_float8_data_is_refused_by_name(tmp_path):
    save_file(
        {"x": np.ones((2, 2), ml_dtypes.float8_e4m3fn)}, path := tmp_path / "data.safetensors"
    )
    with pytest.raises(UsageError, match="x has the dtype F8_E4M3"):
        read_data(path)


def test_a_trace_that_outgrows_the_header_is_packed(tmp_path, monkeypatch):
    tensors = {"scalar": np.float32(2), "empty": np.ones((0, 3)), "none": None}
    tensors |= {"narrow": np.arange(3).astype(ml_dtypes.bfloat16), "large": np.arange(10_000.0)}
    for name, room in [("plain", files._ROOM_IN_HEADER), ("packed", 0)]:
        monkeypatch.setattr(files, "_ROOM_IN_HEADER", room)
        with parity.record(tmp_path / name) as trace:
            for key, each in tensors.items():
                trace.add(key, each)
    assert len(files.File(tmp_path / "packed").index.packed) == 3
    assert compare_traces(tmp_path / "plain", tmp_path / "packed", 0.0, 0.0).status == "pass"
