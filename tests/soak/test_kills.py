"""SIGKILL in the middle of uploads, replacements and deletes, over and over, on one store."""

import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

from tests.deployed import free_port
from tests.service.calls import mark_of
from tests.soak.serving import forked_server, put_marked

KILLS = 200
NETWORK_EVERY = 8
CHANNELS = 20_000  # enough for a kill to land inside a write


class Ledger:
    """What clients were told. A request that got no answer may have taken effect, or not."""

    def __init__(self):
        self._marks = itertools.count(1)
        self.sent = {}  # the name that each mark was sent to
        self.known = {}  # the mark of each (name, version) that was answered or listed
        self.doomed, self.deleted, self.checked = set(), set(), set()
        self.uploads = 0

    def upload(self, http, name=None, network=False):
        mark = next(self._marks)
        name = self.sent[mark] = name or f"m{mark}"
        version = put_marked(http, name, mark, CHANNELS, network)
        assert self.known.setdefault((name, version), mark) == mark, "a number was used again"
        self.uploads += 1

    def delete(self, http, name, version):
        self.doomed.add((name, version))
        http.delete(f"/v2/models/{name}/versions/{version}").raise_for_status()
        self.deleted.add((name, version))

    def verify(self, http):
        """Call every version that is new since the last time. Returns all that are stored."""
        models = http.get("/v2/models").json()["models"]
        stored = {(model["name"], int(model["version"])) for model in models}
        assert stored >= self.known.keys() - self.doomed, "an upload was lost"
        assert not stored & self.deleted, "a deleted version came back"
        self.deleted |= self.doomed - stored
        self.doomed -= stored
        for name, version in stored - self.checked:
            mark = mark_of(http, f"{name}/versions/{version}")
            assert self.sent[mark] == name
            assert self.known.setdefault((name, version), mark) == mark
        self.checked |= stored
        return sorted(stored)


def until_killed(job, *arguments):
    with suppress(httpx.TransportError):
        job(*arguments)


def test_kills(tmp_path):
    rng, ledger, port = random.Random(0), Ledger(), free_port()
    for kill in range(KILLS):
        with forked_server(tmp_path, port) as (server, http), ThreadPoolExecutor(16) as pool:
            stored = ledger.verify(http)
            # These wait a second before they answer, so some rounds wait for them.
            slow = [(ledger.upload, http, f"swapped{rng.randrange(3)}") for _ in range(2)]
            slow += [(ledger.delete, http, *key) for key in rng.sample(stored, len(stored) // 20)]
            if kill % NETWORK_EVERY == 0:
                slow.insert(0, (ledger.upload, http, "swapped0", True))
            jobs = [pool.submit(until_killed, *job) for job in slow[:12]]
            if kill % 4 == 0:
                for job in jobs:
                    job.result()
            answered = threading.Event()

            def keep_uploading(http=http, answered=answered):
                try:
                    while True:
                        ledger.upload(http)
                        answered.set()
                finally:
                    answered.set()

            jobs += [pool.submit(until_killed, keep_uploading) for _ in range(4)]
            answered.wait()
            time.sleep(rng.uniform(0, 0.03))
            server.kill()
            server.join()
            for job in jobs:
                job.result()
            assert server.exitcode == -signal.SIGKILL
    with forked_server(tmp_path, port) as (_, http):
        ledger.checked.clear()
        kept = len(ledger.verify(http))
    cut = len(list(tmp_path.glob("drafts/*")))
    print(
        f"\n{KILLS} kills: {ledger.uploads} uploads answered, {len(ledger.sent) - ledger.uploads} "
        f"not, {cut} files cut; {len(ledger.deleted)} versions deleted and {kept} kept"
    )
