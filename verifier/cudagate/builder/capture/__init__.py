"""Observes a build, and saves the PTX behind its cubins and test twins for a static cudart.

tracer.py reports each process as it exits, recorder.py copies what the CUDA tools and the linker
read into store.py's directory, and collector.py selects the part that a package or binary needs.
"""
