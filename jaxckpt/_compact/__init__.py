"""A smaller training state: 8-bit moments, and 16-bit weights with an 8-bit remainder."""
