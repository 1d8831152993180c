"""Python imports this in each process that a test starts."""

import gc

# Most of them do little besides importing, which makes many objects and no garbage.
gc.set_threshold(50_000)
