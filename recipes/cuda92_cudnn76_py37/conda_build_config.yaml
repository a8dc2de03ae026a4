# Written by `cudagate render` (b23d966c8ad5). Edit the matrix.
python:
  - "3.7"
