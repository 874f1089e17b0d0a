"""What every layer shares. It imports nothing from the rest of the package."""
