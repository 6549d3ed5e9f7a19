"""These tests compare Qwen3.5, DeepSeek-V3 and GLM-4.5 on Megatron's layers with transformers."""

import pytest

from tests.learner.common import TP2
from tests.learner.test_parity import short
from tests.learner.todays import CHANGES, check


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("layout", [[], [TP2]], ids=short)
def test_matches_transformers(train, todays, name, layout):
    check(train, todays(name), layout)
