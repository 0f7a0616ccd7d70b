"""Seeded hours in the life of healthy jobs, and of the monitoring around them. Any page or straggler is false."""

import random
from collections import Counter

import yaml

from lab.prometheus import rule_files
from lab.simulation.incidents import SCRAPE_INTERVAL, scrape_of
from lab.simulation.job import Job
from lab.simulation.node import USED_PORT
from lab.simulation.replay import PAGE, ask, input_series
from lab.simulation.schedule import Layout
from rules.sharding import PAGING_METRICS

HOUR, TICK = 3600, 5
LAYOUTS = [Layout(*sizes) for sizes in ((1, 1, 4), (2, 1, 2), (1, 2, 2))]
_METRICS = PAGING_METRICS | {"nccl_rank_communication_seconds_total", "nccl_rank_feeding_seconds_total", "nccl_job_interrupted_info"}  # fmt: skip
_OF_STRAGGLERS = ("nccl_exporter:node:info", "nccl_rank:communication", "nccl_job:communication", "NcclRankStraggling")
_TIME = ("nccl_exporter_time_seconds", ())


class _Life:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        options = {"name": f"job{seed}", "per_node": 2, "start": 0, "seed": seed, "timed": self.chance.random() < 0.5}
        self.job = Job(self.chance.choice(LAYOUTS), **options)
        self.is_server = self.chance.random() < 0.2
        self.job.timeout = 86400.0 if self.is_server else 600.0
        self.job.feeder = 0 if self.is_server else None
        self.phases = {node: self.chance.randrange(0, SCRAPE_INTERVAL, TICK) for node in self.job.nodes}
        self.scrapes, self.seen = {node.name: {} for node in self.job.nodes}, Counter()

    def live(self):
        events = self.pause, self.checkpoint, self.evaluation, self.restart, self.slow_start, self.flap
        events += self.debugger, self.idle_server if self.is_server else self.rollouts
        while self.job.now < HOUR:
            self.wait(self.chance.randrange(60, 900), later_tick=60)
            event = self.chance.choice(events)
            self.seen[event.__name__.replace("_", " ")] += 1
            event()
            self.job.resume()

    def pause(self):
        self.job.halt(self._any_rank())
        self.wait(self.chance.choice((10, 15, 20)))

    def checkpoint(self):
        self.job.halt(self._any_rank(), doing="busy")
        self.wait(self.chance.randrange(20, 240))

    def evaluation(self):
        self.job.halt(0, doing="computing")
        self.wait(self.chance.randrange(20, 240))

    def debugger(self):
        self.job.halt(self._any_rank(), doing="debugger")
        self.wait(self.chance.randrange(20, 580))

    def idle_server(self):
        self.job.starve(0)
        self.wait(self.chance.randrange(20, 900))

    def rollouts(self):
        self.job.starve(0)
        self.wait(self.chance.randrange(20, 110))

    def restart(self):
        for worker in self.job.workers:
            self.job.kill(worker.rank, after=self.chance.uniform(0, 4), exit_code=1)
        self.wait(10)
        self.job.launch(self.chance.sample(self.job.nodes, len(self.job.nodes)))

    def slow_start(self):
        self.restart()
        self.job.hold_start(self._any_rank())
        self.wait(self.chance.randrange(20, 240))

    def flap(self):
        self.chance.choice(self.job.nodes).port_errors[USED_PORT] += 1

    def _any_rank(self):
        return self.chance.randrange(len(self.job.workers))

    def wait(self, seconds, later_tick=SCRAPE_INTERVAL):
        """Little changes after the first 25 s, so the ticks then grow, and several scrapes may find the same values."""
        early = min(seconds, 25)
        for tick in [TICK] * (early // TICK) + [later_tick] * ((seconds - early) // later_tick):
            self.job.run(tick, tick=tick)
            for node, phase in self.phases.items():
                now = int(self.job.now)
                if times := [
                    at for at in range(now - tick + TICK, min(now, HOUR) + 1, TICK) if at % SCRAPE_INTERVAL == phase
                ]:
                    self._scrape(node, times)

    def _scrape(self, node, times):
        """At any time a scrape may fail, or an exporter restart."""
        values = scrape_of(node, _METRICS)
        for at in times:
            luck = self.chance.random()
            self.scrapes[node.name][at // TICK] = values | {_TIME: at + node.clock_error} if luck > 0.005 else {}
            self.seen.update({"failed scrape": luck <= 0.005, "exporter restart": luck < 0.001})
            if luck < 0.001:
                node.restart_exporter()


def _straggler_rules():
    files = (yaml.safe_load(path.read_text()) for path in rule_files())
    rules = [rule for file in files for group in file["groups"] for rule in group["rules"]]
    return [rule for name in _OF_STRAGGLERS for rule in rules if rule.get("record", rule.get("alert")).startswith(name)]


def pages_in_an_hour_each(seeds):
    """The jobs that paged or had a straggler named, how many had ranks that the rules saw waiting, and what the jobs went through."""
    series, seen = [], Counter()
    for seed in seeds:
        life = _Life(seed)
        life.live()
        series += input_series(life.scrapes)
        seen += life.seen
    questions = {
        "straggled": 'group by (training_job) (max_over_time(ALERTS{alertname="NcclRankStraggling",alertstate="firing"}[1h]))',
        "paged": f"group by (training_job) (max_over_time({PAGE}[1h]))",
        "waited": "group by (training_job) (max_over_time(nccl_job:waiting_ranks:sum[1h]))",
    }
    answers = [labels for labels, _ in ask(series, questions, HOUR, interval=TICK, more_rules=_straggler_rules())]
    paged = [f"{each['training_job']} {each['question']}" for each in answers if each["question"] != "waited"]
    return paged, len(answers) - len(paged), seen
