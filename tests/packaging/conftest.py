import contextlib

import pytest
from installing import User


@pytest.fixture(scope="session")
def user():
    with contextlib.closing(User()) as made:
        yield made
