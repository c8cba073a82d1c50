"""The one place that decides what we may write or delete: we change only what we wrote.

A run takes its folder with `FolderOwner`, and a sweep with `take_sweep_folder`. A side file such as `job.sh`
gets its name from `free_name`. The output of a command goes through `claim_output`.
"""
