"""unijob on Dramatiq."""
