"""The emulator: a CUDA driver and runtime that run a program's PTX on the CPU."""
