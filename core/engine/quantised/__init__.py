"""The arithmetic of the storage codecs. Importing it loads the CPU kernels."""
