import numpy as np

from tests.support.models import NOW
from warmstart.offline.data.events import Events, clear_synthetic_timestamps
from warmstart.offline.data.splits import has_calendar_times, has_event_order
from warmstart.schemas.times import DAY_MS
from warmstart.store.history.tally import get_undated_time_ms


def test_cleared_synthetic_timestamps_give_no_event_order_or_calendar():
    times = np.array(
        [get_undated_time_ms(NOW + (10 * user + send_index) * DAY_MS) for user in range(3) for send_index in range(3)]
    )
    users = np.arange(9, dtype="i4") // 3
    items = np.arange(9, dtype="i4") % 3
    ones = np.ones(9, "f4")
    sent_events = Events(users, items, ones, times, ones, ones > 0)
    assert (has_event_order(sent_events), has_calendar_times(sent_events)) == (True, True)
    cleared_events = clear_synthetic_timestamps(sent_events)
    assert (cleared_events.times.any(), has_event_order(cleared_events), has_calendar_times(cleared_events)) == (
        False,
        False,
        False,
    )
