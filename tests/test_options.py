"""A method built in Python is the one that its name builds, and what was chosen stays chosen."""

from dataclasses import fields, replace

import pytest
from by_hand import small_classifier, small_detector

import options
import support.options
from baselines.l2p import L2P
from baselines.references import Naive
from baselines.tuning import Sequential
from methods import IDPA, ToRe
from plus.method import PlusOptions
from support.options import choose_method, parse
from support.run.catalogue import METHODS

SERVED = [(name, kind) for name, method in METHODS.items() for kind in method.lr]
both_classes = pytest.mark.parametrize(
    "Options", [options.Options, support.options.Options], ids=["the lesson's", "train.py's"]
)


@pytest.fixture(scope="module")
def models():
    return {"detection": small_detector(), "classification": small_classifier()}


@both_classes
@pytest.mark.parametrize(("name", "kind"), SERVED)
@pytest.mark.slow
def test_a_method_built_in_python_equals_the_one_built_by_its_name(name, kind, Options, models):
    argv, given = ["--method", name], Options()
    if name == "idpa+":  # it has options of its own, and would download its second model
        argv += ["--backbone", "random"]
        least = PlusOptions if Options is options.Options else Options
        given = least(backbone="random", size=128)
    method_class, by_name = choose_method(parse(argv), kind)
    built = METHODS[name](models[kind], given).options
    assert method_class is METHODS[name] and isinstance(built, Options)
    for option in {option.name for option in fields(built)} - {"method"}:
        ours, theirs = getattr(built, option), getattr(by_name, option)
        assert (ours, type(ours)) == (theirs, type(theirs)), option


@both_classes
@pytest.mark.parametrize(
    ("method_class", "kind", "expected"),
    [
        (IDPA, "detection", {"lr": 0.1, "ipg": True, "size": 512, "vocabulary": "routed"}),
        (Naive, "detection", {"ipg": False, "dpa": False}),
        (Sequential, "detection", {"lr": 3e-5, "vocabulary": "seen"}),
        (L2P, "classification", {"lr": 0.03, "prompt_length": 5}),
        (ToRe, "classification", {"lr": 3e-3, "size": 224, "layers": 2, "batch": 4}),
    ],
)
def test_a_method_brings_its_own_defaults(method_class, kind, expected, Options, models):
    for given in (Options(), replace(Options(), seed=1)):
        settled = method_class(models[kind], given).options
        assert {name: getattr(settled, name) for name in expected} == expected


@both_classes
@pytest.mark.parametrize(
    ("method_class", "kind", "name"),
    [
        (Naive, "detection", "ipg"),
        (Sequential, "detection", "lr"),
        (Sequential, "detection", "vocabulary"),
        (L2P, "detection", "prompt_length"),
        (ToRe, "classification", "size"),
        (ToRe, "classification", "layers"),
    ],
)
def test_a_chosen_value_wins_even_if_it_equals_the_default(method_class, kind, name, Options):
    (usual,) = (option.metadata["default"] for option in fields(Options) if option.name == name)
    assert getattr(Options().for_method(method_class, kind), name) != usual
    chosen = Options(**{name: usual})
    for given in (chosen, replace(Options(), **{name: usual}), replace(chosen, seed=1)):
        assert getattr(given.for_method(method_class, kind), name) == usual


def test_a_flag_wins_over_the_recipe_and_the_recipe_over_the_method():
    given = parse(["--method", "sequential", "--recipe", "paper", "--epochs", "3.5"])
    settled = choose_method(given, "detection")[1]
    assert (settled.epochs, settled.lr, settled.keys, settled.together) == (3.5, 1e-4, 1, False)


@both_classes
def test_settling_twice_changes_nothing(Options):
    once = Options(seed=3).for_method(Naive, "detection")
    assert once.for_method(Naive, "detection") == once
