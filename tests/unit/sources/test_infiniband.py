from nccl_exporter.sources.infiniband import InfinibandSource


def poll(sysfs):
    events = []
    InfinibandSource(str(sysfs)).poll(events.append)
    ports, health = events
    return ports.ports and sum(port.is_active for port in ports.ports), health.up, health.expected


def port(sysfs, device, number, has_counters=True):
    folder = sysfs / f"class/infiniband/{device}/ports/{number}"
    (folder / "counters").mkdir(parents=True)
    if has_counters:
        (folder / "counters/port_xmit_data").write_text("0\n")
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


def test_one_unreadable_adapter_hides_no_other(tmp_path):
    port(tmp_path, "mlx5_0", 1).mkdir()
    port(tmp_path, "mlx5_1", 1).write_text("4: ACTIVE\n")
    assert poll(tmp_path) == (1, False, True)


def test_a_port_without_counters_is_a_blind_spot_unless_it_is_a_spare(tmp_path):
    (state := port(tmp_path, "mlx5_0", 1, has_counters=False)).write_text("1: DOWN\n")
    assert poll(tmp_path) == (0, False, True)
    port(tmp_path, "mlx5_1", 1).write_text("4: ACTIVE\n")
    assert poll(tmp_path) == (1, True, True)
    state.write_text("4: ACTIVE\n")
    assert poll(tmp_path) == (2, False, True)


def test_counters_are_read_where_the_driver_has_them(tmp_path):
    files = {
        "mlx5_0": {
            "counters/port_xmit_data": "10",
            "counters/port_rcv_data": "N/A (no PMA)",
            "counters/link_downed": "2",
            "hw_counters/rnr_nak_retry_err": "1",
            "hw_counters/local_ack_timeout_err": "9",
        },
        "rdmap0s6": {"hw_counters/tx_bytes": "7", "hw_counters/rx_bytes": "8"},
    }
    for device, counters in files.items():
        (state := port(tmp_path, device, 1, has_counters=False)).write_text("4: ACTIVE\n")
        for name, text in counters.items():
            (state.parent / name).parent.mkdir(exist_ok=True)
            (state.parent / name).write_text(text + "\n")
    events = []
    InfinibandSource(str(tmp_path)).poll(events.append)
    assert [(each.transmitted_bytes, each.received_bytes, each.fatal_errors) for each in events[0].ports] == [
        (40, None, {"link_downed": 2}),
        (7, 8, {}),
    ]
