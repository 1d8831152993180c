"""Storage for the features of jobs: atomic records that expire, and waitlists. It holds no policy."""
