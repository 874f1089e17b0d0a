"""Random draws, trajectories and Monte-Carlo evaluation."""
