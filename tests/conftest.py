import os

import pytest
from hypothesis import settings

from dssd import Engine
from dssd.training.train import train
from examples import word_level_model
from tests.tiny import PROMPT, FixedCosts, save_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    if (mark := item.get_closest_marker("slow_except")) and set(mark.args).isdisjoint(
        item.callspec.id.split("-")
    ):
        item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    os.environ["DSSD_HOME"] = str(tmp_path_factory.mktemp("home"))
    os.environ.pop("DSSD_MODEL", None)


@pytest.fixture(scope="session")
def load():
    """Loads an engine whose rows and drafters are free, so that no tree depends on timing."""

    def load(folder, **options):
        engine = Engine.load(folder, **{"device": "cpu", **options})
        engine.costs = FixedCosts(dict.fromkeys(engine.model.kernels.tree_sizes, 1.0))
        return engine

    return load


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def items(tmp_path_factory):
    """The worked example's model."""
    return word_level_model.build(tmp_path_factory.mktemp("items"))


@pytest.fixture(scope="session")
def pack(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("pack")
    return train(folder, out=out, tokens=20_000, steps=60, device="cpu")[1]


@pytest.fixture(scope="session")
def engine(load, folder, pack):
    return load(folder, pack=pack)


@pytest.fixture(scope="session")
def answer(engine):
    """The ids of plain decoding."""
    return engine.generate(PROMPT, max_new_tokens=40, drafters=()).ids
