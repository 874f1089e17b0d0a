"""What a GPU is given: compiled without one, and checked and timed on one."""
