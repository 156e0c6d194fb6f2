"""Back ends. Each is loaded by name (see `rooftile.runtime.registry`), and imports no other."""
