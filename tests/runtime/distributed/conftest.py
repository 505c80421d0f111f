import pytest

from ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    pool = Ranks(6, tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()
