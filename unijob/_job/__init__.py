"""What a job is declared with: its name, options and policies. And what it learns of a run, and its outcome."""
