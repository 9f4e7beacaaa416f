"""The GGUF container, and the names and row orders that its producers use."""
