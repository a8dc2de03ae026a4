"""Stage 1 of the compiler: PTX text to a syntax tree."""
