"""One cell of the grid of servers, service times and loads, and the bar that it must meet."""

from dataclasses import dataclass

from tests.overload.simulation import Traffic, constant, heavy_tailed, simulate, steps

SERVICE_TIMES = (0.001, 0.01, 0.1, 1.0, 10.0)
SERVERS = (1, 4, 16, 64)
SHAPES = ("step", "ramp", "cold")


@dataclass(frozen=True)
class Cell:
    where: str
    servers: int
    service_time: float
    heavy: bool
    load: float
    shape: str = "step"

    def __str__(self):
        tail = "heavy" if self.heavy else "constant"
        size = f"{self.servers}x{self.service_time:g}s"
        return f"{self.where}-{size}-{tail}-{self.load:g}x-{self.shape}"

    @property
    def capacity(self):
        return self.servers / self.service_time

    def run(self, arrivals, seed, **options):
        service = (heavy_tailed if self.heavy else constant)(self.service_time)
        return simulate(self.where, self.servers, Traffic(arrivals, service), seed=seed, **options)

    def refused_share(self, seed=1, requests=20_000):
        """Under a load that the bare app copes with, from clients that wait for it."""
        rate = self.load * self.capacity
        seconds = max(1.5, requests / rate)
        lead = {
            "step": [(rate / 5, seconds / 10)],
            "ramp": [((0, rate), seconds / 4)],
            "cold": [],
        }[self.shape]
        patience = max(10, 200 * self.service_time)
        return self.run(steps(*lead, (rate, seconds)), seed, client_timeout=patience).refused()

    def under_overload(self, seed=1):
        """Goodput, once the guard has settled.

        Clients give up after a second, or ten service times if that is longer.
        """
        rate, calm = self.load * self.capacity, 0.5 * self.capacity
        unit = max(1.0, 10 * self.service_time, 100 / self.capacity) * (3 if self.heavy else 1)
        unit = min(unit, max(1.0, 10 * self.service_time) * 30)
        lead = {
            "step": [(calm, unit)],
            "ramp": [(calm, unit), ((calm, rate), 2 * unit)],
            "cold": [],
        }[self.shape]
        start = sum(seconds for _, seconds in lead) + 4 * unit
        end = start + max(2 * unit, 2000 / self.capacity)
        arrivals = steps(*lead, (rate, end - start + 4 * unit))
        result = self.run(arrivals, seed, timeout=max(1.0, 10 * self.service_time))
        return result.goodput(start, end)
