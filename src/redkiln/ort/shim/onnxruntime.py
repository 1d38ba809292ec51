"""`redkiln ort` puts this folder on PYTHONPATH, so that child processes get redkiln too."""

import redkiln.ort

redkiln.ort.install()
