"""Private, throw-away servers on free ports. Nothing here talks to a server it did not start."""

import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import redis
import trustme

from unijob_contract.waiting import wait_for

# Debian's rabbitmq-server on PATH is a wrapper that switches user; the real script is in its lib folder.
# `run.py newer` names a folder of other versions' programs.
_BROKERS_PATH = os.environ.get("TEST_BROKERS") or os.pathsep.join(["/usr/lib/rabbitmq/bin", os.environ.get("PATH", "")])
_POSTGRESQL_PATH = os.pathsep.join([*map(str, Path("/usr/lib/postgresql").glob("*/bin")), os.environ.get("PATH", "")])
PASSWORD = "s3cret/p@ss#word"
_ESCAPED = "s3cret%2Fp%40ss%23word"


def free_port():
    # Below the range that outgoing connections use, so that a stopped server can have its port back.
    while True:
        port = random.SystemRandom().randrange(12_000, 30_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


class Server:
    def __init__(self, folder, certificates=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.certificates = certificates
        self.port, self.tls_port = free_port(), free_port()
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.stop(signal.SIGKILL)

    def start(self):
        with (self.folder / "output.log").open("ab") as log:
            self.process = self.launch(stdout=log, stderr=log, stdin=subprocess.DEVNULL, start_new_session=True)
        wait_for(self._listening, 90, self._output)

    def stop(self, how=signal.SIGTERM):
        if self.process:
            self._signal(how)
            self.process.wait(60)
            self.process = None

    @contextmanager
    def stopped(self, *how):
        self.stop(*how)
        try:
            yield
        finally:
            self.start()

    def restart_empty(self):
        with self.stopped(signal.SIGKILL):
            for data in ("data", "appendonlydir"):
                shutil.rmtree(self.folder / data, ignore_errors=True)

    @contextmanager
    def frozen(self):
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def _signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def _listening(self):
        """Whether our own process holds the port, so that a stranger on it is never taken for ours."""
        assert self.process.poll() is None, self._output()
        family = [psutil.Process(self.process.pid)]
        with suppress(psutil.NoSuchProcess):
            family += family[0].children(recursive=True)
            ports = {c.laddr.port for each in family for c in each.net_connections() if c.status == "LISTEN"}
            return {self.port, self.tls_port if self.certificates else self.port} <= ports
        return False

    def _output(self):
        return (self.folder / "output.log").read_text()


class Redis(Server):
    program = shutil.which("redis-server", path=_BROKERS_PATH)
    package = "redis-server"
    extra = ()

    @property
    def url(self):
        return f"redis://:{_ESCAPED}@127.0.0.1:{self.port}/0"

    @property
    def tls_url(self):
        return f"rediss://:{_ESCAPED}@localhost:{self.tls_port}/0?ssl_ca_certs={self.certificates / 'ca.pem'}"

    @contextmanager
    def full(self):
        with self.client() as client:
            client.config_set("maxmemory", 1)
            try:
                yield
            finally:
                client.config_set("maxmemory", 0)

    @contextmanager
    def read_only(self):
        with self.client() as client:
            client.replicaof("127.0.0.1", free_port())
            try:
                yield
            finally:
                client.replicaof("NO", "ONE")

    def limited_user(self, *rules):
        """The URL of a new user with these ACL rules."""
        name = f"limited{free_port()}"
        with self.client() as client:
            client.execute_command("ACL", "SETUSER", name, "on", f">{PASSWORD}", *rules)
        return self.url.replace("//", f"//{name}", 1)

    def client(self):
        return redis.Redis.from_url(self.url)

    def _listening(self):
        with suppress(redis.BusyLoadingError), self.client() as client:
            return super()._listening() and client.ping()
        return False

    def launch(self, **options):
        settings = ["--bind", "127.0.0.1", "--port", self.port, "--dir", self.folder, "--requirepass", PASSWORD]
        settings += ["--appendonly", "yes", "--save", "", *self.extra]
        if self.certificates:
            pem = self.certificates / "server.pem"
            settings += ["--tls-port", self.tls_port, "--tls-cert-file", pem, "--tls-key-file", pem]
            settings += ["--tls-auth-clients", "no"]
        return subprocess.Popen([self.program, *map(str, settings)], **options)


class RabbitMQ(Server):
    program = shutil.which("epmd") and shutil.which("rabbitmq-server", path=_BROKERS_PATH)
    package = "rabbitmq-server"
    epmd = None
    extra = "{max_message_size, 16777216}"  # the default from RabbitMQ 4.0

    @property
    def url(self):
        return f"amqp://tests:{_ESCAPED}@127.0.0.1:{self.port}"

    @property
    def tls_url(self):
        return f"amqps://tests:{_ESCAPED}@localhost:{self.tls_port}?cacertfile={self.certificates / 'ca.pem'}"

    @property
    def client_certificate(self):
        """A key and its certificate, with which the user `tests` logs in by EXTERNAL."""
        return self.folder / "client.pem"

    def __exit__(self, *error):
        super().__exit__(*error)
        if self.epmd:
            self.epmd.kill()
            self.epmd.wait()

    def launch(self, **options):
        if not self.epmd:  # left to Erlang, it would outlive the node
            self.epmd_port = free_port()
            self.epmd = subprocess.Popen(["epmd", "-address", "127.0.0.1", "-port", str(self.epmd_port)], **options)
        settings = f'{{default_user, <<"tests">>}}, {{default_pass, <<"{PASSWORD}">>}}'
        # A delay that ends while the server starts can miss its queue, and would be tried again after three minutes.
        settings += ", {dead_letter_worker_publisher_confirm_timeout, 10000}"
        if self.extra:
            settings += f", {self.extra}"
        plugins = ""
        if self.certificates:
            settings += self._tls_settings()
            plugins = "rabbitmq_auth_mechanism_ssl"
        (self.folder / "rabbitmq.config").write_text(f"[{{rabbit, [{settings}]}}].\n")
        (self.folder / "plugins").write_text(f"[{plugins}].\n")
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": self.folder,
            "LANG": "C.UTF-8",
            "ERL_EPMD_PORT": self.epmd_port,
            "RABBITMQ_NODENAME": f"unijob{self.port}@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODE_PORT": self.port,
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder / "logs",
            "RABBITMQ_CONF_ENV_FILE": self.folder / "none",
            "RABBITMQ_ADVANCED_CONFIG_FILE": self.folder / "none.config",
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbitmq.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "plugins",
            # One scheduler that doesn't spin, for small machines.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none "
            "-kernel inet_dist_use_interface {127,0,0,1}",
        }
        self.environment = {name: str(value) for name, value in environment.items()}
        return subprocess.Popen([self.program], env=self.environment, **options)

    def _tls_settings(self):
        """A client may show a certificate, and need not."""
        pem, clients = self.certificates / "server.pem", self.folder / "client-ca.pem"
        if not clients.exists():
            authority = trustme.CA()
            authority.cert_pem.write_to_path(clients)
            issued = authority.issue_cert("tests.example", common_name="tests")
            issued.private_key_and_cert_chain_pem.write_to_path(self.client_certificate)
        return (
            f', {{ssl_listeners, [{{"127.0.0.1", {self.tls_port}}}]}}'
            f', {{ssl_options, [{{certfile, "{pem}"}}, {{keyfile, "{pem}"}}, {{cacertfile, "{clients}"}}'
            ", {verify, verify_peer}, {fail_if_no_peer_cert, false}]}"
            ", {auth_mechanisms, ['PLAIN', 'AMQPLAIN', 'EXTERNAL']}, {ssl_cert_login_from, common_name}"
        )

    def list_names(self):
        """The queues and exchanges that unijob declared."""
        code = 'io:format("~p", [rabbit_amqqueue:list_names() ++ rabbit_exchange:list_names()]).'
        return sorted(re.findall(r'"(unijob[^"]*)"', self._control("eval", code)))

    @contextmanager
    def full(self):
        """With a memory alarm."""
        self._control("set_vm_memory_high_watermark", "0.000001")
        try:
            yield
        finally:
            self._control("set_vm_memory_high_watermark", "0.4")

    def limited_user(self, configure, write, read):
        """The URL of a new user who has each right on the names that match its pattern."""
        name = f"limited{free_port()}"
        user, patterns = f'<<"{name}">>', ", ".join(f'<<"{each}">>' for each in (configure, write, read))
        self._control(
            "eval",
            f'rabbit_auth_backend_internal:add_user({user}, <<"{PASSWORD}">>, <<"tests">>), '
            f'rabbit_auth_backend_internal:set_permissions({user}, <<"/">>, {patterns}, <<"tests">>).',
        )
        return self.url.replace("tests", name, 1)

    def _control(self, *arguments):
        command = [Path(self.program).with_name("rabbitmqctl"), *arguments]
        return subprocess.check_output(command, env=self.environment, text=True)


class HastyRabbitMQ(RabbitMQ):
    extra = "{consumer_timeout, 3000}, {channel_tick_interval, 500}"


class PostgreSQL(Server):
    program = shutil.which("initdb", path=_POSTGRESQL_PATH)
    package = "postgresql"

    def __init__(self, folder, certificates=None):
        # It refuses to run as root, and another user cannot enter pytest's folders.
        super().__init__(tempfile.mkdtemp(prefix="unijob-postgresql-"))
        self.user = "nobody" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(self.folder, self.user)
        (self.folder / "password").write_text(PASSWORD)
        create = [self.program, "-D", "data", "-U", "tests", "--pwfile", "password", "-A", "password", "--no-sync"]
        subprocess.run([*create, "-E", "UTF8"], cwd=self.folder, user=self.user, capture_output=True, check=True)

    def __exit__(self, *error):
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self.folder)

    @property
    def url(self):
        return f"postgresql://tests:{_ESCAPED}@127.0.0.1:{self.port}/postgres"

    def new_database(self, options=""):
        """Give the URL of an empty one."""
        name = f"db{os.urandom(6).hex()}"
        with psycopg.connect(self.url, autocommit=True) as db:
            db.execute(f"create database {name} {options}")
        return self.url.removesuffix("postgres") + name

    @contextmanager
    def read_only(self):
        """It refuses writes, as a standby does."""
        with psycopg.connect(self.url, autocommit=True) as db:
            db.execute("set default_transaction_read_only = off")
            db.execute("alter system set default_transaction_read_only = on")
            db.execute("select pg_reload_conf()")
            try:
                yield
            finally:
                db.execute("alter system reset default_transaction_read_only")
                db.execute("select pg_reload_conf()")

    def stop(self, how=signal.SIGTERM):
        if self.process:
            if how == signal.SIGKILL:
                self._signal(how)
            else:  # at SIGTERM it would wait for its clients
                self.process.send_signal(signal.SIGINT if how == signal.SIGTERM else how)
            self.process.wait(60)
            self.process = None

    def launch(self, **options):
        program = Path(self.program).resolve().with_name("postgres")
        settings = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        return subprocess.Popen([program, *settings], cwd=self.folder, user=self.user, **options)

    def _signal(self, number):
        """Each of its processes has a group of its own."""
        parent = psutil.Process(self.process.pid)
        for process in [parent, *parent.children()]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _listening(self):
        with suppress(psycopg.OperationalError):
            return super()._listening() and psycopg.connect(self.url).close() is None
        return False


class PgBouncer(Server):
    """In transaction mode, before a PostgreSQL server."""

    program = shutil.which("pgbouncer", path=os.pathsep.join(["/usr/sbin", os.environ.get("PATH", "")]))
    package = "pgbouncer"

    def __init__(self, behind):
        super().__init__(behind.folder / "pgbouncer")
        self.behind = behind
        self.url = behind.url.replace(str(behind.port), str(self.port))

    def launch(self, **options):
        (self.folder / "users").write_text(f'"tests" "{PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={self.behind.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {self.port}\nunix_socket_dir =\nauth_type = plain\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        return subprocess.Popen([self.program, "pgbouncer.ini"], cwd=self.folder, user=self.behind.user, **options)


class SQS(Server):
    """moto's stand-in for Amazon SQS."""

    program = sys.executable
    package = "moto"

    def __init__(self, folder, certificates=None):
        super().__init__(folder)

    @property
    def url(self):
        return f"sqs://tests:secret@127.0.0.1:{self.port}"

    def launch(self, **options):
        return subprocess.Popen([self.program, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)], **options)
