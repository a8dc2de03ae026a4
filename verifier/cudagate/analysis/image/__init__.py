"""The root file system of a container image, and the environments in it."""
