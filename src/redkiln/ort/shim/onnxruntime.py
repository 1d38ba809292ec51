"""`redkiln ort` puts this folder on PYTHONPATH, so that child processes get redkiln too."""

import importlib.util
import sys

if importlib.util.find_spec("redkiln") is None:
    raise ImportError(f"`redkiln ort` needs redkiln in the program's own Python, which is {sys.executable}.")

import redkiln.ort

redkiln.ort.install()
