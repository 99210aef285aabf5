"""Running a suite, through the queue or on this machine, up to its published report."""
