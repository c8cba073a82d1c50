"""From globs and folders to one data set of many files."""
