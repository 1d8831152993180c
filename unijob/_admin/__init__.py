"""Moving an application: adopting native tasks, comparing backends, and migrating jobs."""
