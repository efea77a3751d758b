import os

import pytest

from tests.integration.cluster.hosts import two_hosts

collect_ignore_glob = [] if os.environ.get("RUN_CLUSTER_TESTS") else ["test_*.py"]


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as made:
        yield made
