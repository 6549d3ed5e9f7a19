"""`asyncrl plan`: the real scheduler, among simulated replicas and a simulated learner."""
