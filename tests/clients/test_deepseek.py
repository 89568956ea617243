"""MLA preprocess gives the attention scores of a layer that we did not write. docs/mla.md states these errors."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_scores_are_those_of_transformers_deepseek_v3():
    paths = ROOT / "build/clients/transformers-4.51", ROOT / "build/clients/current", ROOT
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}
    command = sys.executable, Path(__file__).parent / "programs/transformers_deepseek.py"
    results = json.loads(subprocess.check_output(command, env=environment))
    assert len(results) == 22
    for dtype, cache_mode, quant_mode, error in results:
        rounding = {"torch.float16": 0.001, "torch.bfloat16": 0.008}[dtype]
        limit = rounding if quant_mode == 3 and cache_mode != 2 else 0.03
        assert error <= limit, (dtype, cache_mode, quant_mode)
