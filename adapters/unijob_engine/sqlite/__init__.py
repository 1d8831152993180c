"""SQLite, in the tables of Huey."""
