"""The parts of track_biped.py."""
