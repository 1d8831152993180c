"""Features of jobs. Each is a middleware over the store."""
