"""Run a script or a module with the emulator as its GPU: python -m tests.emulator [-m] TARGET [ARGUMENTS]

The Python processes that it starts get the emulator too.
"""

import os
import runpy
import sys

from tests.emulator import HERE, install

install()
search_path = [os.environ.get("PYTHONPATH"), str(HERE / "startup"), str(HERE.parent.parent)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
if sys.argv[1] == "-m":
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__")
else:
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
