"""Whole jobs, written on the roles as a user could write them."""
