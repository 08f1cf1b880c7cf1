"""Seeded random faults under load. In the end, the state must equal the reference.

The seed fixes the faults and their order. Where each one lands in a batch is up to the scheduler.
"""

import random
import shutil
import tempfile
import time
from collections import Counter
from contextlib import closing

import click

from tests.faults.proxy import END_OF_STREAM
from tests.faults.scene import ITEMS, PROGRESS, SCANS, Scene, frozen, patiently, wait_until_ready
from tests.support import wait_until
from tests.support.stack import Stack


class Faults:
    """Each public method breaks something, asserts that it did, and heals it."""

    def __init__(self, scene, seed):
        self._scene, self._random = scene, random.Random(seed)
        self.workers = [scene.worker(), scene.worker()]

    def kill_a_worker_in_mid_batch(self):
        patiently(self._scene.wait_for_sharing, *self.workers)
        traps = [self._scene.proxy.stall(self._point()) for _ in self.workers]
        for trap in traps:  # Each holds one worker.
            trap.wait()
        worker = self._take_worker()
        worker.kill()
        assert worker.wait() < 0
        for trap in traps:
            trap.release(forward=self._random.random() < 0.5)
        self.workers.append(self._scene.worker())

    def stop_a_worker(self):
        worker = self._take_worker()
        worker.terminate()
        assert worker.wait(30) == 0
        self.workers.append(self._scene.worker())

    def freeze_a_worker_past_its_session(self):
        sleeper = self._take_worker()
        with frozen(sleeper.pid):
            patiently(self._scene.wait_for_sharing, *self.workers)
        self.workers.append(sleeper)
        patiently(self._scene.wait_for_sharing, *self.workers)

    def stall_an_insert(self):
        trap = self._scene.proxy.stall(self._point())
        trap.wait()
        self._pause()
        trap.release()

    def lose_a_reply(self):
        self._scene.proxy.lose_reply(self._point(), END_OF_STREAM).wait()

    def cut_the_connections(self):
        wait_until(self._scene.proxy.cut)

    def stop_clickhouse(self):
        with self._scene.stack.stopped("clickhouse"):
            self._pause()

    def kill_clickhouse(self):
        self._scene.kill_server("clickhouse")

    def pause_the_broker(self):
        with frozen(self._scene.stack.pid("broker")):
            self._pause(15)

    def kill_the_broker(self):
        self._scene.kill_server("broker")

    def _take_worker(self):
        return self.workers.pop(self._random.randrange(len(self.workers)))

    def _point(self):
        return self._random.choice([ITEMS, SCANS, PROGRESS])

    def _pause(self, longest=5):
        time.sleep(self._random.uniform(0.5, longest))


def soak(scene, seed, seconds):
    names = [name for name in vars(Faults) if not name.startswith("_")]
    faults, order, fired = Faults(scene, seed), random.Random(seed), Counter()
    deadline = time.monotonic() + seconds
    with scene.load():
        while time.monotonic() < deadline:
            # Every fault has its turn before any has another.
            name = order.choice([each for each in names if fired[each] == min(fired[n] for n in names)])
            click.echo(f"{len(scene.good):9,} records acknowledged; {name.replace('_', ' ')}")
            getattr(faults, name)()
            fired[name] += 1
            for worker in faults.workers:
                assert worker.poll() is None, worker.log.read_text()
                wait_until_ready(worker)
            patiently(scene.check_order)
    scene.check()
    return fired.total()


@click.command()
@click.option("--seed", default=1, show_default=True)
@click.option("--seconds", default=300, show_default=True, help="Start no new fault after this long.")
def main(seed, seconds):
    home = tempfile.mkdtemp(prefix="stocktake-soak-")
    click.echo(f"Seed {seed}. If this fails, the logs stay in {home}/logs")
    with Stack(home) as stack, closing(Scene(stack, "soak", seed)) as scene:
        faults = soak(scene, seed, seconds)
    shutil.rmtree(home)
    click.echo(
        f"After {faults} faults, all {len(scene.good):,} acknowledged records are stored, "
        f"all {len(scene.bad):,} bad ones are quarantined, and the state equals the reference."
    )


if __name__ == "__main__":
    main()
