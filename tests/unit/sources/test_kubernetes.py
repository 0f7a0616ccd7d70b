import msgspec
import pytest

from nccl_exporter import limits
from nccl_exporter.events.schedulers import Pod
from nccl_exporter.sources.kubernetes.objects import ApiPod, describe
from nccl_exporter.sources.kubernetes.table import DELETED_SECONDS, PodTable, pods_from_folders
from tests.support.kubernetes_api import api_pod, uid

STATIC_UID = "0123456789abcdef" * 2


def described(**fields):
    return describe(msgspec.convert(api_pod(1, **fields), ApiPod))


def folders(*uids):
    return pods_from_folders(f"team_train.v2-0_{own}" for own in uids)


@pytest.mark.parametrize(
    ("stall_after", "paging", "expected"),
    [
        ("90s", "true", (90, True, 0)),
        (" 1m30s\n", "False", (90, False, 0)),
        ("45", "off", (45, False, 0)),
        ("0s", "false", (None, False, 1)),
        ("nan", "never", (None, True, 2)),
        ("-5m", "", (None, True, 2)),
        ("9" * 100_000, "true", (None, True, 1)),
    ],
    ids=lambda value: str(value)[:16],
)
def test_annotations(stall_after, paging, expected):
    pod, problems = described(annotations={"nccl-exporter/stall-after": stall_after, "nccl-exporter/paging": paging})
    assert (pod.stall_after, pod.paging, len(problems)) == expected


@pytest.mark.parametrize(
    ("fields", "deleting"),
    [
        ({"deletionTimestamp": "2026-01-01T00:00:00Z"}, True),
        ({"status": {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "Preemption"}]}}, True),
        ({"status": {"conditions": [{"type": "DisruptionTarget", "status": "False"}]}}, False),
        ({"status": {"phase": "Failed", "conditions": [{"type": "Ready", "status": "True"}]}}, False),
    ],
)
def test_only_the_scheduler_makes_a_pod_deleting(fields, deleting):
    assert described(**fields)[0].deleting is deleting


def test_labels_cannot_move_a_pod_to_another_namespace():
    labels = {"volcano.sh/job-name": "theirs", "volcano.sh/job-namespace": "victim"}
    pod, _ = described(labels=labels)
    assert (pod.namespace, pod.workload) == ("team", "vcjob/theirs")


def test_folder_names():
    names = [f"team_train.v2-0_{uid(1)}", f"kube-system_etcd_{STATIC_UID}", "lost+found", f"a_b_c_{uid(2)}", "a_b_c"]
    assert list(pods_from_folders(names).values()) == [
        Pod(uid(1), "team", "train.v2-0"),
        Pod(STATIC_UID, "kube-system", "etcd"),
    ]


def test_a_deleted_pod_stays_while_its_logs_do_and_for_a_while():
    table = PodTable()
    table.delete(Pod(uid(1), "team", "train-0", "job/train"), now=0)
    deleted = (Pod(uid(1), "team", "train-0", "job/train", deleting=True),)
    assert table.merged({}, DELETED_SECONDS - 1) == deleted
    assert table.merged(folders(uid(1)), DELETED_SECONDS + 1) == deleted
    assert table.merged({}, DELETED_SECONDS + 1) == ()


def test_a_folder_that_the_list_lacks_is_a_deleted_pod_unless_static_or_newer():
    table = PodTable()
    table.keep_only({uid(1)}, folders(uid(1), uid(2), STATIC_UID), now=0)
    merged = table.merged(folders(uid(1), uid(2), uid(3), STATIC_UID), now=1)
    assert [pod.uid for pod in merged if pod.deleting] == [uid(2)]


def test_deleted_pods_are_capped_oldest_first():
    table = PodTable()
    for number in range(limits.DELETED_PODS + 5):
        table.delete(Pod(uid(number), "team", "p"), now=0)
    assert [pod.uid for pod in table.merged({}, 0)] == [uid(number + 5) for number in range(limits.DELETED_PODS)]
