"""Which images train and which are scored."""

import pytest
from folder_writers import warned

from data import Dataset, InputError, Sample
from support.readers.splits import train_and_test


def sample(name, label=0, digest=None):
    return Sample(name, digest or name, None, (8, 8), (label,))


def dataset(**splits):
    return Dataset("classification", "class folders", ["a", "b"], splits)


def split(data, seed=0, eval_split=None, group_by=None):
    parts = train_and_test(data, seed=seed, eval_split=eval_split, group_by=group_by)
    return tuple([s.name for s in part] for part in parts)


def eyes():
    return [sample(f"x/{i:02}_{side}.png", int(i < 5)) for i in range(20) for side in "lr"]


def test_test_is_scored_before_val_unless_chosen():
    train, val, test = ([sample(name)] for name in "abc")
    assert split(dataset(train=train, val=val, test=test)) == (["a"], ["c"])
    assert split(dataset(train=train, val=val, test=test), eval_split="Valid") == (["a"], ["b"])
    assert split(dataset(train=train, val=val)) == (["a"], ["b"])
    assert split(dataset(val=val, test=test)) == (["b"], ["c"])
    for choice in "test", "train":
        with pytest.raises(InputError, match=f"--eval-split {choice}"):
            split(dataset(train=train, val=val), eval_split=choice)


@pytest.mark.parametrize("name", ["train", "val", "test"])
def test_a_single_split_is_divided_by_seed_and_class(name):
    data = dataset(**{name: eyes()})
    train, test = split(data)
    assert sorted(train + test) == [s.name for s in eyes()]
    assert (len(test), sum(name < "x/05" for name in test)) == (8, 2)
    assert split(data) == (train, test) != split(data, seed=1)
    assert len(data.warnings) == 1 and warned(data, "split by image")


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("pattern", [r"^\d+", r"(\d+)_[lr]", r"x/(\d+)"])
def test_a_patient_is_on_one_side(seed, pattern):
    data = dataset(train=eyes())
    train, test = split(data, seed, group_by=pattern)
    assert len(test) == 8 and not {name[:4] for name in train} & {name[:4] for name in test}
    assert not warned(data, "by image")


@pytest.mark.parametrize("pattern", ["(", "patient", "png"])
def test_a_useless_pattern_is_refused(pattern):
    with pytest.raises(InputError, match="--group-by"):
        split(dataset(train=eyes()), group_by=pattern)


def test_the_last_image_of_a_class_is_trained_on():
    train, test = split(dataset(train=[sample("a"), sample("b"), sample("c", 1)]))
    assert "c" in train and len(test) == 1
    data = dataset(test=[sample("a")])
    assert split(data) == (["a"], []) and warned(data, "too few images")


def test_leaks_and_unseen_classes_are_warned_of():
    data = dataset(train=[sample("1_l", 0, "same")], test=[sample("1_r", 1, "same")])
    split(data, group_by=r"\d+")
    assert warned(data, "also training images: 1 (1_r)")
    assert warned(data, "patients in both") and warned(data, "no training image: 1 (b)")
