"""Compare the emulator with a recording that the conformance kit made on a GPU."""
