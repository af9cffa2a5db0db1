"""What the tests share."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CASES = ROOT / "tests" / "cases"
ON_RIG = "CUDARIG_KERNELS" in os.environ
