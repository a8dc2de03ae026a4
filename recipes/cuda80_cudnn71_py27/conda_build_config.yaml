# Written by `cudagate render` (c04556143276). Edit the matrix.
python:
  - "2.7"
