"""Starting runs: on hosts with healing, through batch schedulers, and as sweeps."""
