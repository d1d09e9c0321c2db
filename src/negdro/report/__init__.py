"""Format results as text, JSON, CSV and HTML. No statistical computation belongs here."""
