"""Settling a concrete model one strongly connected component at a time, on a CPU."""
