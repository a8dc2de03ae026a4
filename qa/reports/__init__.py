"""Public failure reports and sound package sets, checked from lock files."""
