"""Samples that are cut from stored ones, whatever their format: windows, patches and mixtures."""
