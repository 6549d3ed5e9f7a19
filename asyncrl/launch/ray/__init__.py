"""This package has the `ray` launcher, and the Ray nodes that asyncrl starts for it."""
