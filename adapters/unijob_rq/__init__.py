"""unijob on RQ."""
