"""These modules hold the parts that several model families have in common."""
