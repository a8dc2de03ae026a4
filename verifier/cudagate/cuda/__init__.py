"""CUDA data tables and compatibility rules. No I/O."""
