"""Whether a connection's transaction has written. The session and the driver tell, wherever they can."""

import re
from typing import Any, cast

from sqlalchemy import Connection, Select, event

from unijob.contrib.sqlalchemy.compat import is_set_to_autocommit

# On MariaDB, only its text tells a write that returns rows from a query.
_RETURNING = re.compile(r"\b(insert|replace|update|delete)\b.*\breturning\b", re.IGNORECASE | re.DOTALL)


class Writes:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._driver = cast(Any, connection.connection.driver_connection)
        self.autocommit = _is_autocommit(connection)
        self.any = False
        """Whether a statement is known to have written, also where that was committed at once."""
        self._unsure = False
        self._sqlite = connection.dialect.name == "sqlite"
        if self._sqlite:
            self._began_with = self._driver.in_transaction, self._driver.total_changes
        event.listen(connection, "after_cursor_execute", self._see)

    def close(self) -> None:
        event.remove(self.connection, "after_cursor_execute", self._see)

    def uncommitted(self) -> bool:
        if self.autocommit or self.connection.invalidated:
            return False
        if self._sqlite:  # its driver begins a transaction at the first write, unless it is told to begin sooner
            return bool(self._driver.in_transaction) and (True, self._driver.total_changes) != self._began_with
        if self._unsure and not self.any:
            self._ask_the_server()
        return self.any

    def _see(self, connection: Connection, cursor: Any, sql: str, parameters: Any, context: Any, many: bool) -> None:
        if self.any or context is None:
            return
        compiled = context.compiled
        if context.isinsert or context.isupdate or context.isdelete or context.isddl:
            self.any = True
        elif compiled is not None and isinstance(compiled.statement, Select):
            self.any = any(cte.element.is_dml for cte in compiled.ctes or ())
        elif connection.dialect.name != "postgresql" or self.autocommit:
            self.any = cursor.rowcount > 0 if cursor.description is None else bool(_RETURNING.search(sql))
        else:
            self._unsure = True
            if connection.dialect.is_async:  # a plain `enqueue` in a coroutine could not ask
                self._ask_the_server()

    def _ask_the_server(self) -> None:
        """PostgreSQL gives a transaction an id at its first write."""
        self._unsure = False
        cursor = self.connection.connection.cursor()
        try:
            cursor.execute("select txid_current_if_assigned()")
            self.any = cursor.fetchone()[0] is not None  # type: ignore[index]
        except self.connection.dialect.loaded_dbapi.Error:  # it has failed, so there is nothing left to commit
            pass
        finally:
            cursor.close()


def _is_autocommit(connection: Connection) -> bool:
    if is_set_to_autocommit(connection):
        return True
    # The driver may have been told directly. MySQL's drivers have a method to ask, and their `autocommit` sets it.
    driver = connection.connection.driver_connection
    if ask := getattr(driver, "get_autocommit", None):
        return bool(ask())
    return getattr(connection.connection.dbapi_connection, "autocommit", None) is True
