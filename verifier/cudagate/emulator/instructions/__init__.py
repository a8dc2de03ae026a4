"""The semantics of the pure, lane-wise PTX instructions. `registry` is the entry point."""
