"""What tests and benchmarks share: real jobs and servers, stand-ins for hardware, the simulator and the drills."""
