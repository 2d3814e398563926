"""Alembic migrations. They are a package so that they ship in the wheel."""
