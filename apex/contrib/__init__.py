"""Layers that Apex keeps outside its core."""
