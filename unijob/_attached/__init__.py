"""What unijob adds to a host's own worker, and keeps in the store for a broker that cannot."""
