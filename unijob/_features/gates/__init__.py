"""What limits and rates share. A gate is one key of either: it lets a job through, or keeps it in a waitlist."""
