"""Third-party projects' GPU tests, run on the emulator with their released packages."""
