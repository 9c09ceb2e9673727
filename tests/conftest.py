"""Settings shared by all tests."""

import gc

import pytest
import torch

torch.set_num_threads(1)  # the models here are so small that more threads only slow them down


@pytest.fixture(autouse=True)
def seeded():
    """Every test draws the same numbers, whichever tests ran before it."""
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption(
        "--pretrained",
        action="store_true",
        help="also run the tests that need the pretrained weights (downloads them once)",
    )


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that PyTorch and transformers imported


def pytest_collection_modifyitems(config, items):
    if config.getoption("--pretrained"):
        return
    for item in items:
        if item.get_closest_marker("pretrained"):
            item.add_marker(pytest.mark.skip(reason="needs --pretrained"))
