"""Context following: a reply is checked against the constraints that its prompt states."""
