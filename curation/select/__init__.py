"""Cuts analyzed videos into segments (candidate clips), and selects the clips among them."""
