"""unijob on Huey."""
