from nccl_exporter.sources.infiniband import InfinibandSource


def poll(sysfs):
    events = []
    InfinibandSource(str(sysfs)).poll(events.append)
    ports, health = events
    return ports.active, health.up, health.expected


def port(sysfs, device, number):
    folder = sysfs / f"class/infiniband/{device}/ports/{number}"
    folder.mkdir(parents=True)
    return folder / "state"


def test_counts_active_ports_only(tmp_path):
    for number, state in enumerate(["4: ACTIVE", "1: DOWN", "2: INIT", "5: ACTIVE_DEFER", "4: ACTIVE", ""]):
        port(tmp_path, f"mlx5_{number // 2}", number % 2 + 1).write_text(state + "\n")
    assert poll(tmp_path) == (2, True, True)


def test_a_node_with_no_rdma_is_no_fault(tmp_path):
    assert poll(tmp_path) == (None, False, False)


def test_an_unreadable_port_is_a_fault_and_gives_no_count(tmp_path):
    port(tmp_path, "mlx5_0", 1).mkdir()
    assert poll(tmp_path) == (None, False, True)
