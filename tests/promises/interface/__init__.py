"""List what a program can rely on in the sbtrace that is being imported.

Each module here has a function `collect`, which returns a list of facts for each subject, such as
"layers defaults to 'all'" for `sbtrace.capture`. `tests/promises/test_interface.py` checks that
every fact of a release is still true, so a fact must not depend on the machine or on rounding.

To record a release, run this same code on that release's packages, from the repository's root:

    mkdir -p out/release
    git archive COMMIT sbtrace store analysis jobs | tar -x -C out/release
    PYTHONPATH=out/release:. python -P -m tests.promises.interface tests/stored/COMMIT

The test finds the new record by itself. If you change how a fact is spelled, or add an example,
record every release again in this way. Never edit a record by hand, and never record a release's
folder from later code.
"""

from tests.promises.interface import commands, names, results

# Each part is recorded in a file of its own name. The collectors run in a working folder in which
# `tests/stored/1/lock.zip` has been unpacked, and take the name of the model in it.
PARTS = {"names": names.collect, "commands": commands.collect, "results": results.collect}
