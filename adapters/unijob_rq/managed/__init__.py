"""RQ's key layout and message format for the engine, and the reports to its monitors."""
