"""What every caller sees of the store, wherever it runs."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from schemas.errors import CustomsError

Parameters = Mapping[str, Any]
Row = dict[str, Any]
Columns = Mapping[str, Sequence[Any]]


class StoreUnavailable(CustomsError):
    """ClickHouse is away or cannot take more for now. The same operation may be tried again."""


class QueryFailed(CustomsError):
    """ClickHouse refused the statement, and would again."""


class Store(ABC):
    """Synchronous and thread-safe. Values reach SQL only as parameters, written `{name:Type}`.

    Times come back as aware datetimes in UTC.
    """

    @abstractmethod
    def blocks(
        self, sql: str, parameters: Parameters | None = None, *, binary: bool = False, limited: bool = False
    ) -> Generator[Columns, None, None]:
        """The result a block at a time, in bounded memory. With `binary`, strings stay bytes.

        `limited` is for a query that a person typed: it may not write, and its time and memory are bounded.
        """

    @abstractmethod
    def insert(self, table: str, columns: Columns) -> None:
        """Returns once the rows are on disk."""

    @abstractmethod
    def command(self, sql: str, parameters: Parameters | None = None) -> None:
        """Run a statement that has no result. A mutation has finished when this returns."""

    def stream(
        self, sql: str, parameters: Parameters | None = None, *, limited: bool = False
    ) -> Generator[Row, None, None]:
        for block in self.blocks(sql, parameters, limited=limited):
            for values in zip(*block.values(), strict=True):
                yield dict(zip(block, values, strict=True))

    def query(self, sql: str, parameters: Parameters | None = None) -> list[Row]:
        return list(self.stream(sql, parameters))

    def value(self, sql: str, parameters: Parameters | None = None) -> Any:
        """The first column of the first row, or None."""
        rows = self.query(sql, parameters)
        return next(iter(rows[0].values())) if rows else None


class Proxy(Store):
    """A store that passes each operation on to another."""

    @abstractmethod
    def forward(self, method: str, *arguments: Any, **options: Any) -> Generator[Columns, None, None]:
        """Run the other store's method of this name, and give the blocks of its result, if it has one."""

    def blocks(
        self, sql: str, parameters: Parameters | None = None, **options: bool
    ) -> Generator[Columns, None, None]:
        return self.forward("blocks", sql, parameters, **options)

    def insert(self, table: str, columns: Columns) -> None:
        list(self.forward("insert", table, columns))

    def command(self, sql: str, parameters: Parameters | None = None) -> None:
        list(self.forward("command", sql, parameters))
