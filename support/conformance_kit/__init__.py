"""Records what a CUDA driver does. It needs Python 3.12, and imports only the standard library."""
