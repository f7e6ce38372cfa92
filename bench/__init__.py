"""Measures Sidelane against a peer in the same run. See docs/testing.md."""
