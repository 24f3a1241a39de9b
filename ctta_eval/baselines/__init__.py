"""Other methods behind the same API, with their published settings."""
