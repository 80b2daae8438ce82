"""Meta's human vision models Sapiens and Sapiens2: networks, pre- and postprocessing, and validation."""
