# Written by `cudagate render` (de0d3e55c012). Edit the matrix.
python:
  - "2.7"
