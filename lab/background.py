"""A thread that lasts as long as a `with` block."""

import threading


class Background(threading.Thread):
    """Its `run` is to return once `_done` is set."""

    def __init__(self):
        super().__init__(daemon=True)
        self._done = threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self.join()
