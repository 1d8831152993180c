"""Whether a connection's transaction has written. The session and the driver tell, wherever they can."""

import re
from typing import Any, cast

from sqlalchemy import Connection, Select

from unijob.contrib.sqlalchemy.compat import is_set_to_autocommit, listen_to

# On MariaDB, only its text tells a write that returns rows from a query.
_RETURNING = re.compile(r"\b(insert|replace|update|delete)\b.*\breturning\b", re.IGNORECASE | re.DOTALL)


class Writes:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._driver = cast(Any, connection.connection.driver_connection)
        self.autocommit = _is_autocommit(connection)
        self.has_written = False
        """Whether a statement is known to have written, also where that was committed at once."""
        self._unsure = False
        self._sqlite = connection.dialect.name == "sqlite"
        if self._sqlite:
            self._was_in_a_transaction = self._driver.in_transaction
            self._changes_before = self._driver.total_changes
        self._stop_listening = listen_to(connection, "after_cursor_execute", self._see)

    def close(self) -> None:
        self._stop_listening()

    def uncommitted(self) -> bool:
        if self.autocommit or self.connection.invalidated:
            return False
        if self._sqlite:  # its driver begins a transaction at the first write, unless it is told to begin sooner
            if not self._driver.in_transaction:
                return False
            return not self._was_in_a_transaction or self._driver.total_changes != self._changes_before
        if self._unsure and not self.has_written:
            self._ask_the_server()
        return self.has_written

    def _see(self, connection: Connection, cursor: Any, sql: str, parameters: Any, context: Any, many: bool) -> None:
        if self.has_written or context is None:
            return
        compiled = context.compiled
        if context.isinsert or context.isupdate or context.isdelete or context.isddl:
            self.has_written = True
        elif compiled is not None and isinstance(compiled.statement, Select):
            self.has_written = any(cte.element.is_dml for cte in compiled.ctes or ())
        elif connection.dialect.name != "postgresql" or self.autocommit:
            self.has_written = cursor.rowcount > 0 if cursor.description is None else bool(_RETURNING.search(sql))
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
            self.has_written = cursor.fetchone()[0] is not None  # type: ignore[index]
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
