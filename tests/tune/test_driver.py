"""The dispatcher's own threads. Whole searches on Ray are in the files beside this one."""

import signal
import threading
import time

import pytest

from conceptry.tune import driver
from conceptry.utils.process import STOP_SIGNALS, stop_on_signals
from tests.tune.searches import planned, write_search


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_a_signal_stops_the_search_whichever_thread_takes_it(digits, tmp_path, monkeypatch, number):
    folder = planned(write_search(tmp_path, digits, {"space": {"model.residual_size": [1, 2]}}))
    monkeypatch.setattr(driver, "live_nodes", lambda: [{"CPU": 1}])
    dispatcher, noticed = driver.Dispatcher(folder, None, 0, None), []

    def take_the_signal():
        time.sleep(0.1)  # until the main thread sleeps
        signal.pthread_kill(threading.get_ident(), number)
        noticed.append(dispatcher.stop.wait(10))

    monkeypatch.setattr(dispatcher, "_fit", take_the_signal)
    with stop_on_signals() as stop:
        dispatcher.run(stop)
    assert noticed == [True]
