"""What `finish` turns on: an answer comes whole if it can, and otherwise ends where a reader would."""
