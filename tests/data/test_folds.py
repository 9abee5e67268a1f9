import numpy as np
import pandas as pd
import pytest

import jaxcnn as jc
from tests.data.test_splitting import COUNT, TARGETS
from tests.helpers import assert_same

RNG = np.random.default_rng(1)
ROWS = np.arange(COUNT)
#: Of very different sizes.
PATIENTS = np.unique(RNG.geometric(0.03, COUNT), return_inverse=True)[1]
ILL = (PATIENTS % 8 == 3).astype(int)


def held_by_folds(targets, k, **options):
    pairs = jc.data.folds((np.arange(len(targets)), targets), k, **options)
    for train, validation in pairs:
        assert sorted([*train[0], *validation[0]]) == list(range(len(targets)))
        assert_same(validation[1], targets[validation[0]])
    held = [validation[0] for _, validation in pairs]
    assert sorted(np.concatenate(held)) == list(range(len(targets)))
    return held


def held_by_split(targets, share, **options):
    return jc.data.split((np.arange(len(targets)), targets), share, **options)[1][0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", TARGETS)
def test_folds_are_even_and_seeded_for_any_targets(name):
    held = held_by_folds(TARGETS[name], 5)
    assert list(map(len, held)) == [200] * 5
    assert_same(held, held_by_folds(TARGETS[name], 5))
    assert set(held[0]) != set(held_by_folds(TARGETS[name], 5, seed=1)[0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", TARGETS)
def test_no_group_is_on_both_sides_for_any_targets(name):
    split = held_by_split(TARGETS[name], 0.3, groups=PATIENTS)
    assert len(split) == pytest.approx(300, abs=10)
    for held in [split, *held_by_folds(TARGETS[name], 4, groups=PATIENTS)]:
        assert 200 < len(held) < 310
        assert not set(PATIENTS[held]) & set(np.delete(PATIENTS, held))


def test_each_fold_has_its_share_of_each_class():
    labels = np.repeat([0, 1, 2], [90, 9, 2])
    counts = [np.bincount(labels[held], minlength=3).tolist() for held in held_by_folds(labels, 3)]
    assert sorted(counts) == [[30, 3, 0], [30, 3, 1], [30, 3, 1]]


def test_groups_are_stratified_and_seeded():
    splits = [held_by_split(ILL, 0.25, groups=PATIENTS, seed=seed) for seed in range(5)]
    folds = [held_by_folds(ILL, 4, groups=PATIENTS, seed=seed) for seed in range(5)]
    assert len({held.tobytes() for held in splits}) == 5
    assert len({held[0].tobytes() for held in folds}) > 1
    for held in splits + [held for parts in folds for held in parts]:
        assert ILL[held].sum() == pytest.approx(ILL.sum() / 4, rel=0.25)


def test_few_or_lopsided_groups_still_give_two_sides():
    groups = np.repeat(range(6), [75, 5, 5, 5, 5, 5])
    labels = np.isin(groups, (4, 5))
    for seed in range(5):
        held = held_by_split(labels, 0.2, groups=groups, seed=seed)
        assert (len(held), labels[held].sum()) == (20, 5)
    for share in (0.01, 0.99):
        assert len(held_by_split(np.zeros(4), share, groups=list("aabb"))) == 2


def test_every_spelling_of_groups_keeps_them_whole():
    names = [f"p{n}" + " " * (row % 2) for row, n in enumerate(PATIENTS)]
    mixed = [(n, float(n), str(n))[row % 3] for row, n in enumerate(PATIENTS.tolist())]
    table = pd.DataFrame({"site": PATIENTS % 2, "number": PATIENTS // 2})
    for groups in (pd.Series(names, index=ROWS[::-1]), pd.Categorical(PATIENTS), mixed, table):
        held = held_by_split(ILL, 0.2, groups=groups)
        assert not set(PATIENTS[held]) & set(np.delete(PATIENTS, held))


def test_groups_of_two_flags_are_four_groups():
    flags = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]})
    assert list(map(len, held_by_folds(np.zeros(4), 4, groups=flags))) == [1] * 4


def test_stratify_chooses_what_is_shared_out():
    site = np.where(ROWS < 50, "north", "south")
    for seed in range(5):
        assert (held_by_split(ILL, 0.2, stratify=site, seed=seed) < 50).sum() == 10
    assert [(held < 50).sum() for held in held_by_folds(ILL, 5, stratify=site)] == [10] * 5
    assert_same(held_by_split(ILL, 0.2, stratify=False), held_by_split(np.zeros(COUNT), 0.2))
    rows = TARGETS["multi-label"]
    assert_same(held_by_split(ILL, 0.2, stratify=rows), held_by_split(rows, 0.2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 1}, "from 2 to the 4 samples"),
        ({"k": 5}, "from 2 to the 4 samples"),
        ({"k": 0.2}, "an integer"),
        ({"groups": [1, 2, 3]}, "3 entries, but there are 4"),
        ({"groups": "site"}, "a sequence"),
        ({"groups": [1, 1, 1, 1]}, "2 groups or more"),
        ({"groups": [1, np.nan, 2, None]}, "positions 1, 3"),
        ({"stratify": [1]}, "stratify has 1 entries"),
    ],
)
def test_what_cannot_be_folded(options, message):
    with pytest.raises(ValueError, match=message):
        jc.data.folds((np.zeros(4), np.zeros(4)), **{"k": 2} | options)
