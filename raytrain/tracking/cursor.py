"""tracking.json: how much of a run has been sent to its MLflow store."""

from dataclasses import asdict, dataclass, field, replace

from raytrain.runs.run import RunDir
from raytrain.storage.local import to_json
from raytrain.tracking.store import label, named_uri


@dataclass
class Cursor:
    store: str | None
    """The store's URI without credentials. None is the store in RAYTRAIN_HOME."""
    run_id: str | None = None
    offset: int = 0
    """Bytes of the journal that have been sent."""
    settled: int = 0
    """The last attempt whose end has been sent in full."""
    abandoned: int = 0
    """The last attempt whose end the store did not take, and which now waits for `sync`."""
    error: str | None = None
    last: str = ""
    """The journal's last bytes before the offset, which show whether it was rewritten."""
    compare: bool = False
    """Whether the store may have points beyond the offset, so that each is looked up first."""
    renamed: dict[str, str] = field(default_factory=dict)
    """MLflow's names for those that it would refuse."""
    system_offset: int = 0
    system_last: str = ""
    """Like `offset` and `last`, for the system metrics."""

    @classmethod
    def read(cls, run: RunDir) -> "Cursor":
        return cls(**run.folder.read_json("tracking.json") or {"store": None})

    @classmethod
    def for_store(cls, run: RunDir, uri: str | None) -> "Cursor":
        """Return the cursor if it belongs to this store, or else a new one."""
        cursor, store = cls.read(run), label(uri)
        return replace(cursor, store=store) if label(cursor.store) == store else cls(store)

    def write(self, run: RunDir) -> None:
        """A run that is still of format 1 gets its fields only. The others follow from them."""
        first = ("store", "run_id", "offset", "settled", "abandoned", "error")
        fields = {k: value for k, value in asdict(self).items() if run.format > 1 or k in first}
        run.folder.write("tracking.json", to_json(fields), durable=False)


def own_uri(run: RunDir) -> str | None:
    """Return the store that the run's folder names, with the environment's credentials if they fit.

    Ask `store.trusted` before sending anything there.
    """
    named, store = named_uri(), Cursor.read(run).store
    store = label(store)  # what looks like credentials could hide another host
    return named if named and label(named) == store else store


def behind(run: RunDir) -> bool:
    """Whether the run has ended and its store lacks some of it."""
    last = run.attempts()[-1]
    return last.state().ended and Cursor.read(run).settled != last.number


def unattempted(run: RunDir) -> bool:
    """Whether the run is behind and its store has not refused the end either."""
    return behind(run) and Cursor.read(run).abandoned != run.attempts()[-1].number
