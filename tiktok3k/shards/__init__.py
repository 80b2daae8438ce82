"""The format of samples (annotated clips), the shards (WebDataset tar files) that hold them, and readers."""
