"""This benchmark inflicts faults of every kind on one run, and then audits what it recorded."""
