"""Stand-ins for Slurm's commands, over a table that a test fills. tests/cluster has the same on a real Slurm."""

import json
import os
import sys

_PROGRAM = """
import json, os, sys
folder, name = os.path.split(sys.argv[0])
state = json.load(open(folder + "/state.json"))
flags = dict(word.partition("=")[::2] for word in sys.argv[1:])
if name in state["failing"]:
    sys.exit("Unable to contact slurm controller")
if sys.argv[1:] == ["show", "config"]:
    sys.exit(print("JobFileAppend           =", state["appends"]))
if sys.argv[1] == "requeue":
    state["jobs"][0] |= state["requeued"]
    json.dump(state, open(folder + "/state.json", "w")) if state["requeued"] else None
if name in ("scontrol", "scancel"):
    with open(folder + "/calls", "a") as calls:
        calls.write(json.dumps([name, *sys.argv[1:]]) + "\\n")
    sys.exit()
def ids(job):
    return job["JobID"], job["ArrayJobID"], job["HetJobID"], f"{job['ArrayJobID']}_{job['ArrayTaskID']}"
for row in state["nodes"] if name == "sinfo" else [job for job in state["jobs"] if flags["--jobs"] in ids(job)]:
    print("".join(row[field] + end for field, _, end in (each.partition(":0") for each in flags["--Format"].split(","))))
"""
OPTED_IN = "nccl-exporter/actions=enabled"


class SlurmCommands:
    def __init__(self, folder):
        self.folder, self._state = folder, {"jobs": [], "nodes": [], "failing": [], "appends": 0, "requeued": {}}
        folder.mkdir()
        for name in ("squeue", "sinfo", "scontrol", "scancel"):
            (folder / name).write_text(f"#!{sys.executable} -IS\n{_PROGRAM}")
            (folder / name).chmod(0o755)
        self.path = f"{folder}:{os.environ['PATH']}"
        self.fail()

    def add(self, job, *, state="allocated", **columns):
        """A simulated job with a `slurm_job`."""
        names = [node.name for node in job.nodes]
        row = {"JobID": job.slurm_job, "ArrayJobID": job.slurm_job, "ArrayTaskID": "N/A", "HetJobID": "N/A"}
        row |= {"State": "RUNNING", "StartTime": "0", "BatchFlag": "1", "Requeue": "1", "Comment": OPTED_IN}
        self._state["jobs"].append(row | {"NodeList": ",".join(names)} | columns)
        self._state["nodes"] += [{"NodeList": name, "NodeHost": name, "StateLong": state} for name in names]
        self.fail()

    def change(self, **columns):
        self._state["jobs"][0] |= columns
        self.fail()

    def on_requeue(self, appends=0, **columns):
        """What the first job's row then becomes, and the cluster's JobFileAppend."""
        self._state |= {"appends": appends, "requeued": columns}
        self.fail()

    def fail(self, *commands):
        (self.folder / "state.json").write_text(json.dumps(self._state | {"failing": commands}))

    @property
    def calls(self):
        """Those that would change something."""
        path = self.folder / "calls"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
