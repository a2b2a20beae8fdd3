"""tests/verl.sh runs these tests, in an environment that has verl."""

import importlib.util
import os
import sys

from tests.harness.daemon import BIN, ROOT

EXAMPLE = ROOT / "clients/python/examples/verl"

if importlib.util.find_spec("verl") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    sys.path.insert(0, str(EXAMPLE))
    os.environ["PATH"] = os.pathsep.join([str(BIN), os.environ["PATH"]])
    os.environ |= {"VERL_USE_EXTERNAL_MODULES": "cpu_platform", "VERL_PLATFORM": "cpu"}
