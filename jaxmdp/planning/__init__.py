"""Backups, the stopping rule, the methods built on them, and their derivatives."""
