# Written by `cudagate render` (fd614c8f307f). Edit the matrix.
python:
  - "2.7"
