"""Models of an outcome that are fitted to rows: generalized linear and instrumental variables."""
