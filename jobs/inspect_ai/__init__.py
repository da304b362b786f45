"""Run a saved probe inside Inspect, as a scorer, and inside Inspect Scout, as a scanner.

Inspect imports this package each time that it starts, so it imports nothing slow. Scout takes
seconds to import, and the scanner is therefore registered only where Scout is running.
"""

import sys
from importlib import import_module

from jobs.inspect_ai.scorer import sbtrace_probe

if sys.modules.get("inspect_scout"):
    import_module("jobs.inspect_ai.scanner")

__all__ = ["sbtrace_probe"]
