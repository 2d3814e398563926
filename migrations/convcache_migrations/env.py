"""Run by Alembic, on the connection that `convcache_server.store.migrate` has locked."""

from alembic import context

context.configure(**context.config.attributes)
context.run_migrations()
