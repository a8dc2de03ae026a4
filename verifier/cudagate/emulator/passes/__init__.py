"""Stage 3 of the compiler: passes that simplify the IR, or instrument it with checks."""
