"""A whole run in one process: the real queue core among simulated replicas and a learner."""
