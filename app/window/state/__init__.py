"""What the window knows and decides. Nothing here imports Qt."""
