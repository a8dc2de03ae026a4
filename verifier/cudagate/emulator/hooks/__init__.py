"""Modules that every Python process under the emulator loads, on Python 2.7 or 3.x."""
