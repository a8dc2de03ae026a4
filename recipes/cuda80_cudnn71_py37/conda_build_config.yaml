# Written by `cudagate render` (980c931e93fa). Edit the matrix.
python:
  - "3.7"
