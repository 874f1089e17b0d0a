"""The linear system of one policy, and its solvers."""
