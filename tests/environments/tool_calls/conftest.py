from functools import cache

import pytest

from tests.environments.tool_calls.models import Model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return cache(lambda template, special=True: Model(tmp_path_factory.mktemp("tokenizer"), template, special))
