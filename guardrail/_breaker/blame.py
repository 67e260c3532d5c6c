"""Finds out whether a breaker's bad calls are one client's, without a count for each client."""

from collections import Counter
from ctypes import Structure, c_int64, c_uint32

_NEARLY_ALL = 0.75


class Blame(Structure):
    """Whose calls have gone badly. Client 0 stands for none, or for several."""

    last_client: int
    in_a_row: int
    suspect: int
    lead: int
    _fields_ = [
        ("last_client", c_uint32),  # whose call was the last to go badly
        ("in_a_row", c_int64),  # and how many were that client's
        ("suspect", c_uint32),  # the leader of a Boyer-Moore majority vote
        ("lead", c_int64),  # at least so many of the window's bad calls are the suspect's
    ]

    def extend_run(self, client: int) -> None:
        self.in_a_row = self.in_a_row + 1 if client == self.last_client else 1
        self.last_client = client

    def vote(self, client: int, bad: int) -> None:
        """Records a client's bad call. `bad` is how many the window holds, with this one."""
        self.extend_run(client)
        lead = min(self.lead, bad - 1) + (1 if client == self.suspect else -1)
        if lead < self.in_a_row:
            self.suspect, lead = client, self.in_a_row
        self.lead = min(lead, bad)

    def culprit(self, calls: int, ended: int, hung: int, hung_client: int, rate: float) -> int:
        """Returns the client that made nearly all the bad calls, or 0.

        Those are `ended` and `hung`. The rest of them must be less than `rate` of the other calls.
        """
        shares = Counter({self.suspect: min(self.lead, ended)})
        shares[hung_client] += hung
        [(client, own)] = shares.most_common(1)
        rest = ended + hung - own
        others_are_well = not rest or rest < rate * (calls - own)
        return client if others_are_well and own >= _NEARLY_ALL * (ended + hung) else 0
