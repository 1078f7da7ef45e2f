"""Using a pair on many transcripts: `scan`, `search`, and the `NLA` object."""
