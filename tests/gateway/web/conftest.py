import pytest

from tests.support.web import RunningServer


@pytest.fixture
def server():
    with RunningServer() as running:
        yield running
