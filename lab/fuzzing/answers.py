"""Other programs' answers, edited, through their readers. Nothing is sent anywhere: the answers come from memory."""

import asyncio
import csv
import io
import json
import re
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import msgspec

from lab.fuzzing.edits import edited_tree
from nccl_exporter.events.base import JobKey
from nccl_exporter.goodput.phases import HAPPENINGS, Happening, Phase
from nccl_exporter.goodput.totals import by_namespace
from nccl_exporter.outputs import goodput
from nccl_exporter.responder.actions.plan import Refused
from nccl_exporter.responder.actions.restart_policies import require_restart
from nccl_exporter.responder.actions.silences import Silences
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.sources.kubernetes.objects import ApiPod, describe
from nccl_exporter.sources.remote.goodput import read_period
from nccl_exporter.sources.remote.prometheus import Prometheus

_NOW, _DAY = 1.8e9, 86400
_JOB = JobKey("research", "llama")
_JOBS = [{"training_namespace": _JOB.namespace, "training_job": name} for name in (_JOB.name, "=other")]


class _CannedClient:
    """Stands for `Client`. Each answer is filed under a part of the request that it is for."""

    scheme, server_name = "http", None

    def __init__(self, answers):
        self._answers = answers

    @asynccontextmanager
    async def session(self):
        yield self

    @asynccontextmanager
    async def get(self, url, params, **_):
        request = f"{url} {' '.join(params.values())}"

        async def body():
            yield json.dumps(next((each for part, each in self._answers.items() if part in request), None)).encode()

        yield SimpleNamespace(status=200, content=SimpleNamespace(iter_any=body))


def _vector(*series):
    return {"data": {"result": [{"metric": labels, "value": [_NOW, str(value)]} for labels, value in series]}}


GOODPUT = json.dumps(
    {
        "vector(time())": _vector(({}, _NOW)),
        "min_over_time": _vector(({}, _NOW - _DAY / 2)),
        "count_over_time": _vector(({}, 40)),
        HAPPENINGS: _vector(*((job | {"event": event}, 5) for job in _JOBS for event in Happening)),
        **{f'phase="{phase}"': _vector(*((job | {"phase": phase}, 7200) for job in _JOBS)) for phase in Phase},
    }
)


def fuzz_goodput(data):
    return goodput_report(edited_tree(GOODPUT, data))


def goodput_report(said):
    """Returns the last report as text, or None if the answers were refused."""
    prometheus = Prometheus("prometheus", _CannedClient(said), 1)
    try:
        period = asyncio.run(read_period(prometheus, _DAY, None))
    except InputError:
        return None
    for rows in (by_namespace(period.jobs), period.jobs):
        text = goodput.as_text(period, rows)
        assert text.replace("\n", "").isprintable()
        assert not re.search(r"\b(nan|inf)\b", text), text
        for row in json.loads(goodput.as_json(period, rows))["rows"]:
            assert 0 <= row["goodput"] <= 1
            assert min(*row["gpu_hours"].values(), row["failures"], row["saves"]) >= 0
        assert len(list(csv.reader(io.StringIO(goodput.as_csv(period, rows))))) == len(rows) + 1
    return text


_TARGET = {"job": "nodes", "instance": "n1:10128"}
_PAGE = {"labels": _JOBS[0] | {"cluster": ""}, "status": {"silencedBy": ["a"]}}
_DISCOVERY = json.dumps(
    {
        "nccl_exporter_address_info": _vector((_TARGET | {"address": "192.0.2.1:10128"}, 1)),
        "last_over_time": _vector((_TARGET | _JOBS[0] | {"node": "n1", "cluster": ""}, 1)),
        "v1/targets": {"data": {"activeTargets": [{"labels": _TARGET, "scrapeUrl": "http://n1:10128/metrics"}]}},
        "v1/alertmanagers": {"data": {"activeAlertmanagers": [{"url": "http://alertmanager/api/v2/alerts"}]}},
        "v1/status/config": {"data": {"yaml": "alerting:\n  alertmanagers:\n"}},
        "v2/alerts": [_PAGE],
    }
)


def fuzz_discovery(data):
    """What Prometheus says of its targets and Alertmanagers, and those of their silences."""
    client = _CannedClient(edited_tree(_DISCOVERY, data))
    prometheus = Prometheus("prometheus", client, 1)

    async def ask():
        with suppress(InputError):
            await prometheus.targets(_JOB.name, None, "http")
        with suppress(Refused):
            await Silences(prometheus, (), client, None).require_none(_JOB)

    asyncio.run(ask())


def _owned_by(kind, api_version):
    owner = {"kind": kind, "name": "a", "apiVersion": api_version, "controller": True}
    annotations = {
        "batch.kubernetes.io/job-index-failure-count": "1",
        "nccl-exporter/stall-after": "90s",
        "volcano.sh/task-spec": "worker",
    }
    return {"name": "a", "labels": {"owner": "me"}, "annotations": annotations, "ownerReferences": [owner]}


def _pod(api_version):
    return {"metadata": _owned_by("Job", api_version), "status": {"containerStatuses": [{"restartCount": 1}]}}


def _job(owner):
    rules = [{"action": "Ignore", "onExitCodes": {"operator": "In", "values": [1]}}]
    spec = {"parallelism": 2, "backoffLimit": 9, "backoffLimitPerIndex": 3, "podFailurePolicy": {"rules": rules}}
    return {"metadata": _owned_by(owner, "example.org/v1"), "spec": spec, "status": {"failed": 1}}


_JOBSET = {
    "metadata": _owned_by("TrainJob", "example.org/v1"),
    "spec": {"failurePolicy": {"maxRestarts": 5, "rules": [{"action": "RestartJobSet", "onJobFailureReasons": []}]}},
    "status": {"restartsCountTowardsMax": 1, "replicatedJobsStatus": [{"jobRestartsCountTowardsMax": [1]}]},
}
_VOLCANO_TASK = {"name": "worker", "policies": [{"action": "RestartJob", "events": ["PodEvicted"]}]}
_VOLCANO = {"spec": {"maxRetry": 5, "tasks": [_VOLCANO_TASK]}, "status": {"retryCount": 1}}
_OWNERS = json.dumps(
    {
        "job": [_pod("batch/v1"), _job("CronJob")],
        "jobset": [_pod("batch/v1"), _job("JobSet"), _JOBSET],
        "volcano": [_pod("batch.volcano.sh/v1alpha1"), _VOLCANO],
    }
)


def fuzz_owners(data):
    """A pod, and then each of its owners, as the API server gives them. Returns how many would start again."""

    async def restarts(objects):
        async def get_owner(kind, *_):
            return msgspec.convert(next(objects, None), kind)

        try:
            pod = await get_owner(ApiPod)
            describe(pod)
            await require_restart(SimpleNamespace(get_owner=get_owner), pod, [pod])
        except (msgspec.ValidationError, Refused):
            return False
        return True

    chains = [each for each in edited_tree(_OWNERS, data).values() if isinstance(each, list)]
    return sum(asyncio.run(restarts(iter(objects))) for objects in chains)
