"""Sites, plans, and the two ways to write a vector. Depends on torch alone."""
