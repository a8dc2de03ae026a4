"""Stage 2 of the compiler: the syntax tree to the IR."""
