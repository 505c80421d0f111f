"""Taking calls from torch's dispatcher to their routes."""
