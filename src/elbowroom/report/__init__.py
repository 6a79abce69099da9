"""What a block did, as data and as text."""
