"""The commands that span several packages."""
