"""Poses of bodies, seen from an origin."""
