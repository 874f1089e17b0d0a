"""Benchmarks. Every answer that is timed is also checked."""
