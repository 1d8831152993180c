"""Operating, as plain functions. The commands only parse their arguments, and print what these give."""
