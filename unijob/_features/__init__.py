"""Features of jobs. Each is a middleware, which `unijob/__init__.py` installs."""
