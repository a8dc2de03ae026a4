# Written by `cudagate render` (a0183de4d684). Edit the matrix.
python:
  - "3.7"
