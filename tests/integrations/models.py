from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, object_session

import unijob
from unijob.contrib.sqlalchemy import session
from unijob_contract import journal


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    state: Mapped[str] = mapped_column(default="new")


@unijob.job
def ship(order: Order):
    journal.write(order.state, same_session=object_session(order) is session())
    order.state = "shipped"
    session().commit()


@unijob.job
async def ship_async(order: Order):
    journal.write(order.state)
    order.state = "shipped"
    await session().commit()
