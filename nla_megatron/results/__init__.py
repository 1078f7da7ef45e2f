"""What the long commands share: the vectors that they read, their saved parts, their records."""
