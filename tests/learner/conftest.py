from contextlib import closing

import pytest

from tests.conftest import from_test_script
from tests.learner.common import MODELS
from tests.learner.pools import Learners
from tests.support.tiny import make_model


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """On the second Megatron, only the quick tier's tests run by default."""
    for item in items:
        is_second = hasattr(item, "callspec") and item.callspec.params.get("train") == "0.19"
        if is_second and len(list(item.iter_markers("slow"))) > 1:  # one is the version's own
            item.add_marker("extended")


@pytest.fixture(scope="package", params=["installed", pytest.param("0.19", marks=pytest.mark.slow)])
def train(request, tmp_path_factory):
    path = from_test_script("ASYNCRL_TEST_MEGATRON") if request.param == "0.19" else None
    with closing(Learners(tmp_path_factory, megatron=path)) as learners:
        yield learners


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return {
        name: make_model(tmp_path_factory.mktemp(name), **shape) for name, shape in MODELS.items()
    }
