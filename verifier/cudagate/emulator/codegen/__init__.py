"""Stage 4 of the compiler: the IR to LLVM IR that runs a whole warp, and then to machine code."""
