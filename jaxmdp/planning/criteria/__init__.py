"""What each criterion adds to the engine."""
