"""These fixtures give the learner's tests their models, and ranks that stay up between tests."""

import functools
import importlib
from contextlib import closing

import pytest

from asyncrl.models import families
from tests.conftest import from_test_script
from tests.learner.common import MODELS
from tests.learner.pools import Learners
from tests.learner.todays import CHANGES
from tests.made_up import family_path
from tests.support.tiny import make_model
from tests.support.todays_models import make_todays_model


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """On the second Megatron, only the quick tier's tests run by default."""
    for item in items:
        is_second = hasattr(item, "callspec") and item.callspec.params.get("train") == "0.19"
        if is_second and len(list(item.iter_markers("slow"))) > 1:  # one is the version's own
            item.add_marker("extended")


@pytest.fixture(scope="package", params=["installed", pytest.param("0.19", marks=pytest.mark.slow)])
def train(request, tmp_path_factory):
    """These learners run on the CPU, once with each version of Megatron."""
    path = from_test_script("ASYNCRL_TEST_MEGATRON") if request.param == "0.19" else None
    with closing(Learners(tmp_path_factory, megatron=path)) as learners:
        yield learners


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """These are the folders of the tiny models, by their names in `MODELS`."""
    return {
        name: make_model(tmp_path_factory.mktemp(name), **shape) for name, shape in MODELS.items()
    }


@pytest.fixture(scope="session")
def todays(tmp_path_factory):
    """This function gives the folder of a tiny model, by its name in `CHANGES`."""
    return functools.cache(
        lambda name: make_todays_model(tmp_path_factory.mktemp(name), name, **CHANGES[name])
    )


@pytest.fixture(scope="module")
def xyz(tmp_path_factory):
    """This is a model of the made-up family, which this process knows while the module runs."""
    importlib.import_module("tests.made_up.in_transformers")
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    layers = {"num_hidden_layers": 4, "dense_sizes": [48, 26]}
    family_path.add_family()
    yield make_model(tmp_path_factory.mktemp("xyz"), "xyz", **experts, **layers)
    families.__path__.remove(family_path.FOLDER)
