"""Loads `_hvdrun` into a worker's Python, and then gives way to the user's own `sitecustomize`.

The agent serves this folder as an archive, which PYTHONPATH or hvdrun.pth puts on the search path.
Any Python may find it there, so this file keeps to what every version can run.
"""

import os
import sys

_archive = os.path.dirname(__file__)
_others = [each for each in os.environ.get("PYTHONPATH", "").split(":") if each != _archive]
if not _others:
    del os.environ["PYTHONPATH"]
elif "PYTHONPATH" in os.environ:
    os.environ["PYTHONPATH"] = ":".join(_others)

try:
    if sys.hexversion >= 0x03080000 and sys.implementation.name == "cpython":
        __import__("_hvdrun").start()
except Exception as error:
    sys.stderr.write("hvdrun: this worker's stalls cannot be explained: " + repr(error) + "\n")

sys.path[:] = [each for each in sys.path if each != _archive]
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if __name__ not in str(error):
        raise
finally:
    sys.modules.setdefault(__name__, _this)  # The import that is under way expects to find one.
