"""One program per contender. Each takes OUTPUT MODEL..., and writes milliseconds per step there."""
