"""The store on PostgreSQL, which replicas share. docs/reference/storage.md describes it."""
