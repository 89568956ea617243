"""`python -m apex check` verifies an install."""

import argparse

import torch

from apex._check import check_install

parser = argparse.ArgumentParser("python -m apex")
check = parser.add_subparsers(required=True, dest="command").add_parser(
    "check", help="run every op on each device against float64, and exit non-zero on a mismatch"
)
check.add_argument(
    "--device", type=torch.device, action="append", help="by default the CPU and every accelerator"
)
raise SystemExit(not check_install(parser.parse_args().device))
