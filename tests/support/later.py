"""A process that loads this believes that it is TEST_SECONDS_AHEAD seconds later than it is."""

import os
import time
from datetime import timedelta

from unijob._clock import Clock
from unijob._runtime import runtime

ahead, real = float(os.environ["TEST_SECONDS_AHEAD"]), time.time
time.time = lambda: real() + ahead
runtime[Clock].ahead = timedelta(seconds=ahead)
