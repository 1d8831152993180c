"""Makes a worker say at once that it has no job process."""

from unijob._worker import serve

serve._COMPLAIN_AFTER = 0
serve._COMPLAIN_EVERY = 0.5
