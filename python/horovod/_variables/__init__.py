"""Keeps replicas equal in frameworks whose variables are read and assigned as NumPy arrays."""
