# Written by `cudagate render` (5c2194ede35c). Edit the matrix.
python:
  - "2.7"
