"""`convcache`, with one more library: one that keeps its results as lines of `KEY=ALGORITHM`."""

from convcache import Environment, Problem
from convcache._cli import main
from convcache._core.answer import served_candidate
from convcache._run.libraries import LIBRARIES
from convcache._run.library import Library
from convcache.v1.cache_pb2 import Measurement
from convcache.v1.service_pb2 import RecordItem

ENVIRONMENT = Environment("any", "toy")


class Toy(Library):
    name = "Toy"

    def prepare(self):
        self._path, self._known = self.job.slot.path / "toy.txt", set()
        for entry in self.job.mirror.pull(ENVIRONMENT):
            if served := served_candidate(entry):
                self._known.add(f"{entry.problem.variant}={served.name}")
        self._path.write_text("".join(f"{line}\n" for line in self._known))
        self.job.ledger.add_pull((self.name, ENVIRONMENT), len(self._known))
        self.job.variables.set("TOY_FILE", str(self._path))

    def poll(self, processes):
        for line in set(self._path.read_text().split("\n")[:-1]) - self._known:
            self._known.add(line)
            key, algorithm = line.split("=")
            problem, runs = Problem.opaque(key).to_proto(), [Measurement(name=algorithm)]
            self.note_searches(
                ENVIRONMENT, items := [RecordItem(problem=problem, measurements=runs)]
            )
            self.job.mirror.record(ENVIRONMENT, items)


if __name__ == "__main__":
    LIBRARIES.append(Toy)
    main()
