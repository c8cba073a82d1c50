"""Measurements of speed, memory and fault tolerance. docs/performance.md gives the commands."""
