"""Lining up tokens, with no script."""

import numpy as np
import pytest

from parity.subjects.script.lines import Step, Tensor
from parity.subjects.script.matching.rows import texts_in
from parity.subjects.script.matching.tokens import match_tokens
from parity.subjects.script.probe.draft import Draft
from parity.subjects.script.recording import Rank, Writer, index_path

PADDED = {"0": [[5, 6, 7, 0], [8, 9, 0, 0], [4, 3, 2, 1]]}
END_TO_END = [5, 6, 7, 8, 9, 4, 3, 2, 1]


@pytest.fixture
def lined_up(tmp_path):
    def texts(name, passes):
        writer = Writer(tmp_path / name, 0, 1, "torch")
        for batch, inputs in enumerate(passes, 1):
            for part, values in inputs.items():
                line = Tensor(kind="input", step=1, batch=batch, part=f":{part}")
                writer.add_array(line, np.array(values))
        writer.add(Step(step=1, batches=list(range(1, len(passes) + 1))))
        writer.close()
        return texts_in(Rank(index_path(tmp_path / name, 0)), 1)

    return lambda ours, *theirs: match_tokens(texts("a", [ours]), {0: texts("b", theirs)}, True)


@pytest.mark.parametrize(
    "passes",
    [
        [{"0": [END_TO_END]}],
        [{"0": END_TO_END, "cu_seqlens": [0, 3, 5, 9]}],
        [{"0": [END_TO_END], "1": np.zeros((1, 1, 9, 9))}],
        [{"0": [[8, 9, 5, 6, 7], [4, 3, 2, 1, 0]]}],
        [{"0": [[4, 3, 2, 1]]}, {"0": [[0, 8, 9], [5, 6, 7]]}],
        [{"0": [[1, 5, 6, 7], [1, 1, 8, 9], [4, 3, 2, 1]], "mask": np.tri(4)[[2, 1, 3], ::-1]}],
    ],
)
def test_the_same_documents_are_found_however_they_are_laid_out(lined_up, passes):
    assert lined_up(PADDED, *passes).are_the_same


@pytest.mark.parametrize(
    ("tokens", "lost"), [([5, 6, 7, 4, 3, 2, 1], [2]), ([*END_TO_END, 8, 9], [])]
)
def test_a_packer_that_loses_or_repeats_one_is_not_lined_up(lined_up, tokens, lost):
    found = lined_up(PADDED, {"0": [tokens]})
    assert (found.are_the_same, found.lost) == (False, lost)


def test_tokens_do_not_tell_rows_that_have_an_image_too(lined_up):
    assert lined_up(PADDED, {"0": [END_TO_END], "image": np.ones((1, 3, 2))}) is None


def test_timesteps_are_no_tokens(lined_up):
    assert lined_up({"0": np.ones((2, 2)), "1": [7, 7]}, {"0": np.eye(2), "1": [7, 7]}) is None


def test_prompts_that_are_lost_or_repeated_are_counted(lined_up):
    passes = {"0": [[5, 6], [5, 6]]}, {"0": [[1], [1]]}
    assert lined_up({"0": [[5, 6], [8, 9]]}, *passes).prompts_seen() == {(1, 0): 2, (1, 1): 0}


def test_decoding_may_choose_other_tokens_but_not_another_prompt(lined_up):
    found = lined_up({"0": [[5, 6, 7], [8, 9, 4]]}, {"0": [[5, 6], [8, 2]]}, {"0": [[1], [4]]})
    assert (found.parted, found.lost) == ([1], [2])


def test_a_draft_keeps_the_tensors_that_lie_in_the_pool(tmp_path):
    draft, writer = Draft(tmp_path), Writer(tmp_path, 0, 1, "torch")
    draft.add(line := Tensor(kind="value", step=1, dtype="uint8", shape=(9,), parts=("name",)))
    draft.copy_to(writer)
    writer.close()
    assert Rank(index_path(tmp_path, 0)).tensors("value", 1) == [line]
