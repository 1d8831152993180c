"""Run by `manage.py test`, since Django can be set up only once in a process."""

import asyncio
from contextlib import suppress
from unittest import mock, skipIf

import django
import huey
from asgiref.sync import async_to_sync, sync_to_async
from django.core import checks, mail
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import TextChoices
from django.test import TestCase, TransactionTestCase, override_settings
from django.utils import timezone, translation
from django.utils.functional import SimpleLazyObject
from django.utils.safestring import mark_safe
from shop.models import Order

import unijob
from support import smtp
from unijob._config.settings import settings
from unijob.errors import BrokerError
from unijob.testing import JobQueue

host = huey.MemoryHuey()
seen = []


@unijob.job
def note(value):
    seen.append(value)


class Size(TextChoices):
    SMALL = "S"


@unijob.job
def sized(size: Size):
    seen.append(size)


@unijob.job
async def in_context(order):
    seen.append((translation.get_language(), str(timezone.get_current_timezone()), await Order.objects.acount()))


@unijob.job
async def there_and_back():
    seen.append(await sync_to_async(async_to_sync(asyncio.sleep))(0, "back"))


class WithJobQueue:
    def setUp(self):
        seen.clear()
        self.jobs = self.enterContext(JobQueue())

    def waiting(self):
        return [self.jobs.arguments(each)["value"] for each in self.jobs.enqueued()]


class Commits(WithJobQueue, TransactionTestCase):
    databases = "__all__"

    def test_savepoints(self):
        with self.assertLogs("unijob", "WARNING") as logs, transaction.atomic():
            note.enqueue("outer")
            with transaction.atomic():
                note.enqueue("kept")
            with suppress(KeyError), transaction.atomic():
                note.enqueue("undone")
                raise KeyError
            note.using(after_commit=False).enqueue("at once")
            self.assertEqual(self.waiting(), ["at once"])
        self.assertEqual(self.waiting(), ["at once", "outer", "kept"])
        self.assertEqual(len(logs.output), 1)

    def test_savepoints_made_by_hand(self):
        with transaction.atomic():
            first = transaction.savepoint()
            note.enqueue("undone")
            transaction.savepoint_rollback(first)
            note.enqueue("kept")
            transaction.clean_savepoints()
            second = transaction.savepoint()
            with transaction.atomic():
                note.enqueue("undone too")
            transaction.savepoint_rollback(second)
        self.assertEqual(self.waiting(), ["kept"])

    def test_with_autocommit_off_a_commit_by_hand_sends(self):
        transaction.set_autocommit(False)
        self.addCleanup(transaction.set_autocommit, True)
        for end in (transaction.commit, transaction.rollback):
            with transaction.atomic():
                note.enqueue(end.__name__)
            self.assertNotIn(end.__name__, self.waiting())
            end()
            self.assertEqual(self.waiting(), ["commit"])

    def test_a_coroutine_is_in_its_sync_callers_transaction(self):
        send = async_to_sync(note.aenqueue)
        send("at once")
        for undone in (True, False):
            with transaction.atomic():
                send(undone)
                self.assertEqual(self.waiting(), ["at once"])
                transaction.set_rollback(undone)
        self.assertEqual(self.waiting(), ["at once", False])

    def test_so_is_a_plain_enqueue_in_that_coroutine(self):
        @async_to_sync
        async def send(value):
            note.enqueue(value)

        for undone in (True, False):
            with transaction.atomic():
                send(undone)
                transaction.set_rollback(undone)
        self.assertEqual(self.waiting(), [False])

    def test_the_migration_is_complete(self):
        call_command("makemigrations", "unijob", check=True, dry_run=True, verbosity=0)

    def test_a_task_may_outlive_its_sync_caller(self):
        async def serve():
            answered = asyncio.Event()

            async def afterwards():
                await answered.wait()
                await note.aenqueue("late")

            async def view():
                return asyncio.create_task(afterwards())

            task = await sync_to_async(async_to_sync(view), thread_sensitive=False)()
            answered.set()
            await task

        asyncio.run(serve())
        self.assertEqual(self.waiting(), ["late"])

    def test_it_waits_for_every_open_database(self):
        for fails in (False, True):
            with suppress(KeyError), transaction.atomic("archive"):
                with transaction.atomic():
                    note.enqueue(fails)
                self.assertNotIn(fails, self.waiting())
                if fails:
                    raise KeyError
        self.assertEqual(self.waiting(), [False])

    def test_a_hosts_failing_callback_loses_no_job(self):
        with self.assertRaises(ZeroDivisionError), transaction.atomic():
            transaction.on_commit(lambda: 1 / 0)
            note.enqueue("sent")
        self.assertEqual(self.waiting(), ["sent"])

    def test_a_failed_send_is_raised_after_the_hosts_callbacks(self):
        down = mock.patch.object(settings().adapter, "send", side_effect=BrokerError("down"))
        with down, self.assertRaises(unijob.EnqueueError) as caught, transaction.atomic():
            sent = [note.enqueue(1), note.enqueue(2)]
            transaction.on_commit(lambda: seen.append("callback"))
        self.assertEqual((list(caught.exception.unsent), seen), (sent, ["callback"]))

    def test_records(self):
        with self.assertRaisesRegex(unijob.SerializationError, "not saved"):
            note.enqueue(Order())
        archived = Order.objects.using("archive").create(email="old@example.org")
        gone = Order.objects.create(pk=archived.pk, email="new@example.org")
        note.enqueue([SimpleLazyObject(lambda: archived)])
        note.enqueue(gone)
        gone.delete()
        with self.assertRaisesRegex(unijob.SerializationError, "after delete"):
            note.enqueue(gone)
        with self.assertRaises(unijob.RecordNotFound):
            self.jobs.drain()
        self.assertEqual([(each.email, each._state.db) for each in seen[0]], [("old@example.org", "archive")])

    def test_language_and_zone_reach_an_async_job(self):
        order = Order.objects.create()
        with translation.override("de"), timezone.override("Asia/Tokyo"):
            in_context.enqueue(order)
        asyncio.run(in_context.aenqueue(order))
        self.jobs.drain()
        self.assertEqual(seen, [("de", "Asia/Tokyo", 1), ("en-us", "America/Chicago", 1)])
        self.assertEqual(translation.get_language(), "en-us")


class InATestsTransaction(WithJobQueue, TestCase):
    databases = "__all__"

    def test_only_the_applications_own_atomic_defers(self):
        note.enqueue("at once")
        with transaction.atomic():
            note.enqueue("at its end")
            self.assertEqual(self.waiting(), ["at once"])
        self.assertEqual(self.waiting(), ["at once", "at its end"])
        with transaction.atomic(savepoint=False):  # as around the signals of delete()
            note.enqueue("no savepoint")
        self.assertEqual(self.waiting(), ["at once", "at its end", "no savepoint"])

    @override_settings(EMAIL_BACKEND="unijob.contrib.django.mail.EmailBackend")
    def test_mail_goes_to_a_domain_in_ascii(self):
        mail.send_mail("Hi", "Text", "Jörg <shop@münchen.example>", ["a@bücher.example"])
        sent = self.jobs.arguments(*self.jobs.enqueued())
        self.assertEqual(sent["sender"], "shop@xn--mnchen-3ya.example")
        self.assertEqual(sent["recipients"], ["a@xn--bcher-kva.example"])

    @skipIf(django.VERSION < (6, 1), "MAILERS comes with Django 6.1")
    def test_each_mailer_has_its_own_server(self):
        backend = "unijob.contrib.django.mail.EmailBackend"
        with smtp.serving() as first, smtp.serving() as second:
            boxes = {"default": first, "bulk": second}
            options = {name: {"host": "127.0.0.1", "port": box.port} for name, box in boxes.items()}
            with override_settings(MAILERS={name: {"BACKEND": backend, "OPTIONS": options[name]} for name in boxes}):
                for name in boxes:
                    mail.send_mail("Hi", "Text", "shop@example.org", [f"{name}@example.org"], using=name)
                self.jobs.drain()
        self.assertEqual([box.received[0][0] for box in boxes.values()], [[f"{name}@example.org"] for name in boxes])

    def test_djangos_strings_and_choices_arrive_as_plain_values(self):
        note.enqueue([mark_safe("<b>"), translation.gettext_lazy("a lazy text"), Size.SMALL])
        sized.enqueue(Size.SMALL)
        self.jobs.drain()
        self.assertEqual(ascii(seen), ascii([["<b>", "a lazy text", "S"], Size.SMALL]))

    def test_async_to_sync_works_in_an_async_job_and_after_it(self):
        there_and_back.enqueue()
        self.jobs.drain()
        self.assertEqual([*seen, async_to_sync(asyncio.sleep)(0, "after")], ["back", "after"])

    def test_an_async_job_sees_the_tests_rows(self):
        in_context.enqueue(Order.objects.create())
        self.jobs.drain()
        self.assertEqual(seen[0][2], 1)


class Settings(TestCase):
    @override_settings(UNIJOB={"backend": "inline://"})
    def test_an_inline_job_leaves_its_callers_connection_open(self):
        note.enqueue(Order.objects.create())
        self.assertEqual((Order.objects.count(), connection.closed_in_transaction), (1, False))

    def test_a_dotted_path_attaches_and_the_checks_find_refusals(self):
        self.assertEqual(checks.run_checks(tags=["unijob"]), [])
        with override_settings(UNIJOB={"BACKEND": "cases.host"}):
            note.enqueue(1)
            [error] = checks.run_checks(tags=["unijob"])
        self.assertEqual((host.pending_count(), error.id), (1, "unijob.E001"))
        self.assertIn("shop.jobs.send_receipt", error.msg)

    @override_settings(UNIJOB={"backend": "thread://", "overrides": {"shop.jbos.*": {"timeout": 3}}})
    def test_an_override_that_matches_no_job_is_reported(self):
        self.assertEqual([each.id for each in checks.run_checks(tags=["unijob"])], ["unijob.W002"])

    def test_a_wrong_setting_names_itself(self):
        for wrong in ({"backend": "no.such.app"}, {"backend": "cases.seen"}, {"prefix": "a"}, "thread://"):
            with self.assertRaisesRegex(ImproperlyConfigured, "The UNIJOB setting"), override_settings(UNIJOB=wrong):
                pass
