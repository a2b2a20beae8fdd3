"""The version of all of Lockstep. CMake and both wheels read it from here."""

__version__ = "0.1.0"
