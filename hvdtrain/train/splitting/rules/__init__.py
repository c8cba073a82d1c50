"""One rule for each kind of op. An op without a rule gathers its inputs, and so is slow but right."""
