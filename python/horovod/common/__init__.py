"""The part of the API that knows no framework."""
