"""What each peer is asked to do, as its own users would write it."""
