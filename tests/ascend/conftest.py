import os

collect_ignore_glob = [] if "CANN_EMULATED" in os.environ else ["test_*.py"]
