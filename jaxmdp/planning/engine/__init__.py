"""What every solver shares: the loop, its two backups, the bound, the status and the derivative rule."""
