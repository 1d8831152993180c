"""The web dashboard. It only shows what `_admin` gives."""
