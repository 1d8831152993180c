"""What the core asks of an adapter. `unijob.adapter` makes it public."""
