"""A process that loads this waits a quarter as long for leases, redeliveries and outages."""

from unijob._timings import timings

timings.scale(0.25)
