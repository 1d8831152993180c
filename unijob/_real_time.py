"""The real `datetime` and `date`, which are all that msgspec writes and reads.

freezegun puts subclasses of its own in their place, in every module that has them as a global name. So they are kept
in a class here, and found by their ancestry, since time may be frozen already when this is imported.
"""

import datetime as dt


class Real:
    datetime: type[dt.datetime] = next(cls for cls in dt.datetime.__mro__ if cls.__name__ == "datetime")
    date: type[dt.date] = next(cls for cls in dt.date.__mro__ if cls.__name__ == "date")


def real_datetime(moment: dt.datetime) -> dt.datetime:
    """The same moment, without the subclass that a library such as freezegun or Pendulum has given it."""
    if type(moment) is Real.datetime:
        return moment
    return Real.datetime(*moment.timetuple()[:6], moment.microsecond, moment.tzinfo, fold=moment.fold)


def real_date(day: dt.date) -> dt.date:
    return Real.date(day.year, day.month, day.day)
