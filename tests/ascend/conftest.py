import os

import pytest

collect_ignore_glob = [] if "CANN_EMULATED" in os.environ else ["test_*.py"]


@pytest.fixture(autouse=True)
def count_only_this_tests_leaks():
    import cann

    cann.reset_live()
