"""Around a job: hooks, events and carried context."""
