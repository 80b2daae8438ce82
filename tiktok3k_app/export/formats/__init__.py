"""The built-in exporters, one module each."""
