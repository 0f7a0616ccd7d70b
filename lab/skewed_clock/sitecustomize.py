"""With this folder on PYTHONPATH, a daemon's clock is CLOCK_ERROR seconds ahead. The kernel has one for all nodes."""

import os
import time

_true_time, _ERROR = time.time, float(os.environ["CLOCK_ERROR"])
time.time = lambda: _true_time() + _ERROR
