"""Makes an empty database on a PostgreSQL server, prints its URL, and drops it when stdin closes."""

import sys
import uuid
from urllib.parse import urlsplit

import psycopg

if __name__ == "__main__":
    server, name = sys.argv[1], f"bench_{uuid.uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        try:
            print(urlsplit(server)._replace(path=f"/{name}").geturl(), flush=True)
            sys.stdin.read()
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
