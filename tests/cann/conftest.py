import os

collect_ignore = [] if "CANN_EMULATED" in os.environ else ["test_emulator.py"]
