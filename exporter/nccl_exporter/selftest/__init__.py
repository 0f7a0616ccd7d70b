"""`nccl-exporter selftest`: small real jobs in the user's Python, hung on purpose under a private daemon.

rank_script  what each rank runs                      machine  what that Python and its GPUs offer
jobs         starts ranks and gives them orders       daemon   the private daemon, and its metrics
bench        what the checks work with                checks   what is done, and what must be seen
runner       the order, the time limit and the report
"""
