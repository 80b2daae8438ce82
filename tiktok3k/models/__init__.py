"""Pretrained models: downloading, loading, and running them on the available device."""
