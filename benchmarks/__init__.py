"""Times the public interfaces beside their peers and a plain copy: `python -m benchmarks --help`."""
