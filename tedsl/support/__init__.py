"""What every layer needs: limits, safe writes, and living in the user's process."""
