"""`Extractor`, `Verbalizer` and `Reconstructor`: a loaded model, and what it is for."""
