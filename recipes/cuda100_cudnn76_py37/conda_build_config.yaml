# Written by `cudagate render` (9d9941e51886). Edit the matrix.
python:
  - "3.7"
