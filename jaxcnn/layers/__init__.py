"""Layers, one family to a file. Each binds settings and params to a kernel."""
