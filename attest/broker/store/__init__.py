"""The broker's database, on SQLite or PostgreSQL. All SQL lies here."""
