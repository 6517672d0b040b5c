"""The parts of `tools/speed.py`."""
