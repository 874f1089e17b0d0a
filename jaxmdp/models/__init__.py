"""The model interface, its three storage forms, and the checks on what users pass."""
