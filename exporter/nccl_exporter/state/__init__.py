"""What is known of jobs, ranks and GPUs. Pure: the time is an argument."""
