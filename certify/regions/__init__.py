"""What may change about an input. Each kind of region is one file."""
