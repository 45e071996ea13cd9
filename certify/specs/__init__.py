"""What must hold for the outputs. Each kind of specification is one file."""
