"""Buffers requests and responses that other layers must see whole."""
