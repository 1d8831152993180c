"""A host's own tasks, carried as jobs. Each host's part is a `Bridge` beside its adapter."""
