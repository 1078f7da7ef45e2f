"""Whole jobs, each built from the packages above it."""
