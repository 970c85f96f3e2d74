"""State updates that detect faults and distribution shifts."""
