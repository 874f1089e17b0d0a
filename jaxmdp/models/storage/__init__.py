"""The storage forms, one a file. `base.py` is their interface. None of them knows the model."""
