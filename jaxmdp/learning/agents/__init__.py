"""The built-in learners, one algorithm a file. Each is an agent: `init`, `act` and `update`."""
