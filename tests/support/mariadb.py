"""A private MariaDB server."""

import os
import shutil
import subprocess

from support.servers import Server

_PATH = os.pathsep.join(["/usr/sbin", os.environ.get("PATH", "")])


class MariaDB(Server):
    program = shutil.which("mariadbd", path=_PATH)
    package = "mariadb-server"

    @property
    def url(self):
        return f"mariadb+pymysql://root@127.0.0.1:{self.port}/tests"

    def launch(self, **options):
        # Without grant tables it needs no installation, and starts on an empty folder.
        (self.folder / "data" / "tests").mkdir(parents=True, exist_ok=True)
        settings = [
            "--no-defaults",
            f"--datadir={self.folder / 'data'}",
            "--socket=socket",
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
            "--skip-grant-tables",
            "--innodb-log-file-size=4M",
            "--innodb-buffer-pool-size=16M",
        ]
        if os.geteuid() == 0:
            settings.append("--user=root")
        return subprocess.Popen([self.program, *settings], **options)
