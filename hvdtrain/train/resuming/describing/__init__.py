"""Describes the objects of a run by numbers and digests, from which nothing can be rebuilt or read out."""
